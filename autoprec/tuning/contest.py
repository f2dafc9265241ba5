"""The steps of a tuning run, from the fp32 reference to a confirmed winner."""

from collections.abc import Callable
from pathlib import Path

from autoprec.core.errors import AutoprecError
from autoprec.core.findings import Finding
from autoprec.core.modes import Mode
from autoprec.core.recipe import Recipe
from autoprec.core.results import Performance
from autoprec.diagnosis.assessor import Assessor, ReferenceFailure, SeedFor
from autoprec.trials.lab import Lab, accident_in_fp32
from autoprec.trials.performance import estimated, measured
from autoprec.trials.task import AccidentError
from autoprec.tuning.ranking import Contender, best, merit
from autoprec.tuning.reference import stabilise
from autoprec.tuning.search import Search
from autoprec.tuning.study import Study

_MOST_RESTARTS = 3


class Contest:
    """Its attributes say how far it got, even if `run` was cut short."""

    def __init__(self, lab: Lab, study_path: Path | None, *, ranks: bool = True) -> None:
        self.lab = lab
        self.assessor = Assessor(lab, lab.method.own_settings, steps_ahead=3 * lab.method.steps)
        self.contenders: list[Contender] = []
        self.study: Study | None = None
        self.reference_failures: list[ReferenceFailure] = []
        self.hopeless = False
        """fp32 fails too, and nothing mends it."""
        self.winner: Contender | None = None
        """The best so far that is confirmed."""
        self._study_path, self._ranks = study_path, ranks
        self._rated: set[Recipe] = set()

    @property
    def reference_findings(self) -> list[Finding]:
        failures = self.reference_failures
        telling = failures[-1:] if self.hopeless and len(failures) > 1 else []
        return [f for failure in (*telling, *failures[:1]) for f in failure.diagnosis.findings]

    @property
    def findings(self) -> tuple[Finding, ...]:
        """fp32's own first, then the winner's."""
        contenders = sorted(self.contenders, key=lambda contender: contender is not self.winner)
        found = [*self.reference_findings, *(f for c in contenders for f in c.findings)]
        return tuple(dict.fromkeys(found))

    def rank_early(self) -> None:
        """Speed needs no training, so it is known first, unless fp32 cannot take a step."""
        self.lab.require_support()
        try:
            self._performance(self.assessor.reference, final=False)
        except AccidentError as accident:
            if accident.fault.kind != "out-of-memory":
                raise accident_in_fp32(accident.fault) from None
        except AutoprecError:
            pass  # the reference will raise it too, or show that divergence provoked it
        else:
            self._line_up()

    def run(self, on_new_winner: Callable[[], None] = lambda: None) -> None:
        """The callback hears of each winner that the search goes on from, and of its withdrawal."""
        assessor = self.assessor
        assessor.fit_in_memory(assessor.seed(SeedFor.SEARCH))
        while True:
            try:
                self._hold(on_new_winner)
                return
            except ReferenceFailure as failure:
                self.reference_failures.append(failure)
            self.winner = None
            on_new_winner()
            stable = None
            if self.reference_failures[-1].diagnosis.knobs and (
                len(self.reference_failures) <= _MOST_RESTARTS
            ):
                stable = stabilise(self.assessor, self._open_study(), self.reference_failures)
            if stable is None:
                self.hopeless = True
                return
            self.assessor.reference, self.contenders = stable, []

    def _hold(self, on_new_winner: Callable[[], None]) -> None:
        assessor, method = self.assessor, self.lab.method
        seed = assessor.seed(SeedFor.SEARCH)
        assessor.reference_run(seed)
        self._line_up()
        search = Search(assessor, self._open_study())
        hopefuls = [c for c in self.contenders if c.in_the_running and self._beats_fp32(c)]
        faster = [c for c in hopefuls if c.mode is not Mode.FP32]
        self.lab.prefetch(assessor.paired_trial(c.recipe, seed) for c in faster)
        reported = None

        def report_winner() -> None:
            nonlocal reported
            if self.winner is not reported:
                reported = self.winner
                on_new_winner()

        def advance(contender: Contender) -> None:
            report_winner()
            state = search.advance(contender)
            if state == "confirmed":
                self._rate(contender, final=True)
                leading = self._best_of_proven()
                self.winner = leading if leading and leading.is_proven else None
            elif state == "passed" and (contender.changes or contender.performance is None):
                self._rate(contender)

        # The mildest first, and each to the end, so that a run cut short still has an answer.
        for contender in faster:
            while contender.state != "confirmed" and self._best_of_proven(contender) is contender:
                advance(contender)
        if method.trials:
            report_winner()
            search.explore([c for c in hopefuls if c.trial or c.in_the_running], method.trials)
        # Exploring may have mended a mode, and a final timing may have changed the order.
        while (leader := self._leader()) and leader.state != "confirmed":
            advance(leader)
        self.winner = leader

    def _best_of_proven(self, *challengers: Contender) -> Contender | None:
        """fp32 counts as proven: nothing is worth having that does not beat it."""
        proven = [c for c in self.contenders if c.is_proven or c.mode is Mode.FP32]
        return best([*proven, *challengers], self.lab.method.objective)

    def _leader(self) -> Contender | None:
        """A mode that could not be judged leads only if no other is proven to beat fp32."""
        settled = self.winner is not None and self.winner.mode is not Mode.FP32
        undecided = [c for c in self.contenders if c.state == "confirmed" and not c.is_proven]
        running = [c for c in self.contenders if not (settled and c in undecided)]
        return best(running, self.lab.method.objective)

    def _line_up(self) -> None:
        lab, asked = self.lab, self.lab.method.precision
        modes = [mode for mode in Mode if not asked or mode in asked or mode is Mode.FP32]
        self.contenders = [Contender(self.assessor.reference.in_mode(mode)) for mode in modes]
        for contender in self.contenders:
            support = lab.hardware.precisions[contender.mode]
            if support == "unavailable":
                contender.state, contender.reason = "excluded", "not on this hardware"
                continue
            self._rate(contender)
            if reason := self._reason_to_exclude(contender):
                contender.state, contender.reason = "excluded", reason
        ranked = sorted(
            self.contenders, key=lambda c: -merit(c.performance, lab.method.objective)[1]
        )
        for rank, contender in enumerate(ranked):
            contender.rank = rank

    def _reason_to_exclude(self, contender: Contender) -> str | None:
        hardware, method, mode = self.lab.hardware, self.lab.method, contender.mode
        if mode is Mode.FP32 and not (self.assessor.fp32_fits and self.assessor.split == 1):
            return "out of memory"
        if method.precision:
            return None if mode in method.precision else "not asked for"
        if hardware.precisions[mode] == "accelerated" or mode is Mode.FP32:
            return None
        if mode.half == "bf16" and hardware.kind != "cpu":
            return "no native bf16"
        if contender.performance is None and method.objective == "speed":
            return contender.reason  # not worth repairing where it cannot be faster
        return None

    def _beats_fp32(self, contender: Contender) -> bool:
        return best([self.contenders[0], contender], self.lab.method.objective) is contender

    def _rate(self, contender: Contender, *, final: bool = False) -> None:
        """Find what a step of its recipe costs."""
        if not self._ranks or (contender.mode is Mode.FP32 and not self._fp32_runs_whole):
            return
        try:
            contender.performance = self._performance(contender.recipe, final=final)
        except AccidentError as accident:
            if contender.mode is Mode.FP32 and accident.fault.kind != "out-of-memory":
                raise accident_in_fp32(accident.fault) from None
            contender.state, contender.reason = "given-up", accident.fault.summary
            contender.findings.append(
                Finding(
                    cause=accident.fault.kind,
                    precision=str(contender.mode),
                    message=f"while it was timed, the process {accident}.",
                )
            )
        except AutoprecError:
            if contender.mode is Mode.FP32 or contender.state != "untried":
                raise
            contender.reason = "raises an error"  # its trial will show where

    @property
    def _fp32_runs_whole(self) -> bool:
        return self.assessor.fp32_fits and self.assessor.split == 1

    def _performance(self, recipe: Recipe, *, final: bool) -> Performance:
        lab, assessor = self.lab, self.assessor
        if recipe not in self._rated or (final and not lab.emulated):
            activity = "estimating" if lab.emulated else "timing"
            lab.progress.stage(f"{activity} {recipe.precision}", assessor.steps_ahead)
            self._rated.add(recipe)
        fp32 = assessor.reference if assessor.fp32_fits else None
        if lab.method.target:
            return estimated(
                lab, recipe, fp32 if self._fp32_runs_whole else None, lab.method.target
            )
        again = final and recipe.precision is not Mode.FP32
        timed = measured(
            lab, recipe, fp32, fp32_split=assessor.split, thorough=again, repeat=int(again)
        )
        # A machine's pace drifts between timings; only the ratios within one are comparable.
        if self.contenders and (first := self.contenders[0].performance) and timed.speedup:
            return timed.replace(step_ms=first.step_ms / timed.speedup)
        return timed

    def _open_study(self) -> Study:
        if self.study is None:
            method = self.lab.method
            supported = self.lab.hardware.precisions
            modes = [
                mode
                for mode in method.precision or Mode
                if supported[mode] != "unavailable"
                and all(
                    c.in_the_running and self._beats_fp32(c)
                    for c in self.contenders
                    if c.mode is mode
                )
            ]
            self.study = Study(self._study_path, modes, seed=method.seed, steps=method.steps)
        return self.study
