"""The search for the best recipe. `Search.run` is the whole algorithm."""

import logging
from collections.abc import Callable
from pathlib import Path

from autoprec.process.executor import Executor
from autoprec.search.candidate import Candidate, State
from autoprec.search.metric_names import require_metrics
from autoprec.search.ranking import Ranking
from autoprec.search.reference import stabilise
from autoprec.search.repair import CandidateTrials
from autoprec.search.study import Study
from autoprec.search.tester import RecipeTester, ReferenceFailure, SeedFor
from autoprec.verdict.findings import Finding

logger = logging.getLogger(__name__)

_MOST_RESTARTS = 3


class Search:
    """Its attributes say how far it got, even if `run` was cut short."""

    def __init__(
        self, executor: Executor, study_path: Path | None, *, measures_speed: bool = True
    ) -> None:
        executor.require_support()
        method = executor.method
        self.executor = executor
        self.tester = RecipeTester(executor, method.own_settings, steps_ahead=3 * method.steps)
        self.ranking = Ranking(self.tester, measures_speed=measures_speed)
        self.study: Study | None = None
        self.reference_failures: list[ReferenceFailure] = []
        self.hopeless = False
        """fp32 fails too, and nothing mends it."""
        self.winner: Candidate | None = None
        """The best so far that is confirmed."""
        self._study_path = study_path
        self._reported: Candidate | None = None

    def run(self, on_new_winner: Callable[[], None] = lambda: None) -> None:
        """Calls `on_new_winner` before it goes on from a new winner, or after it withdraws one."""
        tester, ranking = self.tester, self.ranking
        seed = tester.seed(SeedFor.SEARCH)
        tester.fit_in_memory(seed)
        while not self.hopeless:
            try:
                # Train fp32, and find what a step of each candidate costs.
                require_metrics(self.executor.method, tester.reference_run(seed))
                ranking.rank()
                worth_trying, to_explore = ranking.worth_trying(), self.executor.method.trials
                trials = CandidateTrials(tester, self._open_study())
                trials.prefetch([c.in_trials for c in worth_trying if not c.start.is_plain_fp32])
                logger.info("worth trying: %s", ", ".join(map(str, worth_trying)) or "nothing")

                while True:
                    # The mildest first, each to its end, so that a run cut short has an answer.
                    ranking.add_switches()
                    candidate = ranking.next_to_try()
                    if candidate is None and to_explore:
                        self._report_winner(on_new_winner)
                        trials.explore(worth_trying, to_explore)
                        to_explore = 0
                        continue
                    # With nothing left to try, the leader still has to be confirmed if it is fp32.
                    candidate = candidate or ranking.leader()
                    if candidate is None or candidate.state is State.CONFIRMED:
                        self.winner = candidate
                        logger.info("the answer is %s", candidate or "that nothing passes")
                        return

                    self._report_winner(on_new_winner)
                    if not candidate.is_plain_fp32:
                        ranking.add_switches(to=candidate)
                    rated = candidate.recipe.variant
                    if candidate.state is State.UNTRIED:
                        trials.try_as_it_is(candidate)
                    elif candidate.state is State.FAILED:
                        trials.repair(candidate)
                    else:
                        trials.simplify(candidate)
                        trials.confirm(candidate)
                    logger.info("%s: %s", candidate, candidate.state.value)

                    # A repair costs speed, and a winner's speed is measured with more care.
                    if candidate.confirmation:
                        ranking.rate(candidate, final=True)
                        self.winner = ranking.best_proven()
                    elif candidate.state is State.PASSED and (
                        candidate.changes
                        or candidate.performance is None
                        or candidate.recipe.variant != rated
                    ):
                        ranking.rate(candidate)

            except ReferenceFailure as failure:
                # fp32 fails too, so nothing so far counts. Find stable settings, and start over.
                logger.info("fp32 itself fails on seed %d", failure.plan.seed)
                self.reference_failures.append(failure)
                self.winner = None
                self._report_winner(on_new_winner)
                mendable = (
                    failure.diagnosis.knobs and len(self.reference_failures) <= _MOST_RESTARTS
                )
                stable = mendable and stabilise(tester, self._open_study(), self.reference_failures)
                if stable:
                    logger.info("the reference is now %s", stable.label(tester.reference))
                    tester.reference, ranking.candidates = stable, []
                self.hopeless = not stable

    @property
    def candidates(self) -> list[Candidate]:
        return self.ranking.candidates

    @property
    def reference_findings(self) -> list[Finding]:
        failures = self.reference_failures
        last = failures[-1:] if self.hopeless and len(failures) > 1 else []
        return [f for failure in (*last, *failures[:1]) for f in failure.diagnosis.findings]

    @property
    def findings(self) -> tuple[Finding, ...]:
        """fp32's own first, then the winner's."""
        candidates = sorted(self.candidates, key=lambda candidate: candidate is not self.winner)
        found = [*self.reference_findings, *(f for c in candidates for f in c.findings)]
        return tuple(dict.fromkeys(found))

    def _report_winner(self, on_new_winner: Callable[[], None]) -> None:
        if self.winner is not self._reported:
            self._reported = self.winner
            on_new_winner()

    def _open_study(self) -> Study:
        if self.study is None:
            method, supported = self.executor.method, self.executor.hardware.precisions
            starts = [candidate.start for candidate in self.ranking.worth_trying()]
            if not self.candidates:  # fp32 failed before anything was ranked
                modes = [m for m in method.precision or supported if supported[m] != "unavailable"]
                starts = [start for start in self.ranking.starts() if start.precision in modes]
            self.study = Study(self._study_path, starts, seed=method.seed, steps=method.steps)
        return self.study
