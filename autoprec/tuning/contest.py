"""The steps of a tuning run, from the fp32 reference to a confirmed winner."""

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
        self.assessor = Assessor(lab, lab.method.own_settings, steps_ahead=5 * lab.method.steps)
        self.contenders: list[Contender] = []
        self.study: Study | None = None
        self.reference_failures: list[ReferenceFailure] = []
        self.hopeless = False
        """fp32 fails too, and nothing mends it."""
        self.winner: Contender | None = None
        self._study_path, self._ranks = study_path, ranks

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

    def run(self) -> None:
        self.lab.require_support()
        assessor = self.assessor
        seeds = [assessor.seed(SeedFor.SEARCH), assessor.seed(SeedFor.CONFIRMATION)]
        self.lab.prefetch(map(assessor.fp32_trial, seeds))
        assessor.fit_in_memory(seeds[0])
        while True:
            try:
                self.winner = self._hold()
                return
            except ReferenceFailure as failure:
                self.reference_failures.append(failure)
            stable = None
            if self.reference_failures[-1].diagnosis.knobs and (
                len(self.reference_failures) <= _MOST_RESTARTS
            ):
                stable = stabilise(self.assessor, self._open_study(), self.reference_failures)
            if stable is None:
                self.hopeless = True
                return
            self.assessor.reference = stable

    def _hold(self) -> Contender | None:
        assessor, method = self.assessor, self.lab.method
        self.contenders = []
        assessor.reference_run(assessor.seed(SeedFor.SEARCH))
        if self.lab.profile.hardware.kind != "cpu":
            assessor.measure_noise(assessor.seed(SeedFor.SEARCH))
        self._line_up()
        search = Search(assessor, self._open_study())

        # Mildest first, so that a faster mode is tried only if it could beat one that passed.
        hopefuls = [c for c in self.contenders if c.in_the_running and self._beats_fp32(c)]
        seed = assessor.seed(SeedFor.SEARCH)
        self.lab.prefetch(
            assessor.paired_trial(c.recipe, seed) for c in hopefuls if c.mode is not Mode.FP32
        )
        for contender in hopefuls:
            passed = [other for other in self.contenders if other.state == "passed"]
            if best([*passed, contender], method.objective) is contender:
                search.advance(contender)
        search.explore([c for c in hopefuls if c.in_the_running], method.trials)

        while (leader := best(self.contenders, method.objective)) and leader.state != "confirmed":
            state = search.advance(leader)
            if state == "confirmed":
                self._rate(leader, final=True)
            elif state == "passed" and (leader.changes or leader.performance is None):
                self._rate(leader)
        return leader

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
        activity = "estimating" if self.lab.emulated else "timing"
        self.lab.progress.stage(f"{activity} {contender.mode}", self.assessor.steps_ahead)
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
        if (first := self.contenders[0].performance) and timed.speedup:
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
