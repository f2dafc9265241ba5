"""Getting a script's own metrics out of a trial."""

from collections.abc import Callable
from typing import Any

from autoprec.core.user_code import is_out_of_memory, one_line
from autoprec.frontends.script.overtime import Overtime
from autoprec.frontends.script.reported import Reported
from autoprec.jobs.options import Method
from autoprec.recipes.calls import Call
from autoprec.taping.handling import Handling
from autoprec.tensors.batches import batch_size
from autoprec.torch_compat.patching import Patches
from autoprec.verdict.limits import LIMITS


class Scoring:
    def __init__(self, method: Method, progress: Callable[[], tuple[int, int]]) -> None:
        """`progress` gives the steps and the backward passes so far."""
        self.has_evaluated = False
        self._is_asked = bool(method.metric_names)
        self._steps: Callable[[], int] = lambda: progress()[0]
        self._reported = Reported(method, self._steps)
        self._overtime = Overtime(progress, method.val_batches)
        self._evaluation: Call | None = None
        """The first call of the one in progress."""
        self._error: BaseException | None = None

    def install(self, patches: Patches) -> None:
        self._reported.install(patches)
        self._overtime.install(patches)

    @property
    def remarks(self) -> list[str]:
        found = []
        if self._overtime.has_cut_evaluation:
            found.append(
                f"Trials evaluate on the first {self._overtime.most_batches:,} batches (ten times "
                "--val-batches), so a metric may not be the size that you know."
            )
        if self._error:
            found.append(
                f"When a trial cut its loop short to reach an evaluation, the script raised "
                f"{one_line(self._error)}."
            )
        return found

    def note_evaluation(self, how: Handling, arguments: Any) -> None:
        if self._evaluation is None:
            self._evaluation, self._reported.samples = how.call, 0
        if how.call == self._evaluation:
            self._reported.samples += batch_size(arguments)
        self._reported.in_half |= how.autocast is not None
        self.has_evaluated = True

    def note_pass(self) -> None:
        self._evaluation = None

    def begin_overtime(self) -> bool:
        """After a trial's last step. Whether there is anything to go on for."""
        self._overtime.begin(may_end_training=self._is_asked)
        return self._is_asked or self._overtime.framework_evaluates

    def is_over(self) -> bool:
        """At a backward pass in overtime, by when any evaluation before it has been reported."""
        began, steps = self._overtime.began, self._steps()
        assert began is not None
        self._reported.flush()
        # Until an evaluation, `acc` may yet turn out to mean `val acc` as well as `train acc`.
        if self._reported.has_all(began // 2, exactly=not self.has_evaluated):
            return True
        self._overtime.end_training()
        return steps >= LIMITS.longest_soak * began

    def may_have_provoked(self, error: BaseException) -> bool:
        """Whether the script's exception may come of being cut short, and so be no fault."""
        if self._overtime.has_intervened and not is_out_of_memory(error):
            self._error = error
        return self._error is not None

    def results(self, has_ended: bool) -> dict[str, Any]:
        """As fields of the run."""
        self._reported.flush()
        return {
            "metrics": self._reported.metrics,
            "names_reported": tuple(self._reported.names) if self._is_asked else (),
            "saw_evaluation": has_ended or self.has_evaluated,
        }
