"""The course of a run: what is done between its steps, whichever loop takes them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor

from autoprec.emulation.host_checks import raising_like_the_cpu
from autoprec.emulation.randomness import paired_randomness
from autoprec.jobs.options import Method
from autoprec.recipes.recipe import Recipe
from autoprec.step.precision import Precision
from autoprec.torch_compat.compiler import compiling_afresh
from autoprec.trials.health import MovementTracker
from autoprec.trials.model_state import disturb
from autoprec.trials.plan import Plan
from autoprec.trials.recorder import RunRecorder
from autoprec.verdict.limits import LIMITS


def checkpoints(steps: int) -> list[int]:
    """The steps after which a run is measured. In a very short run, some are the same."""
    points = range(1, LIMITS.validations + 1)
    return [max(1, round(steps * point / LIMITS.validations)) for point in points]


def recipe_for(plan: Plan, method: Method) -> Recipe:
    """With a warm-up that is short enough for a trial to reach the peak."""
    return plan.recipe.replace(warmup_steps=min(plan.recipe.warmup_steps, method.steps // 3))


@contextmanager
def conditions_of(plan: Plan, precision: Precision) -> Iterator[None]:
    """Around a run. A paired one draws the reference's random numbers, compiled or not."""
    device = precision.layout.device
    with ExitStack() as stack:
        stack.enter_context(raising_like_the_cpu(device))
        if plan.recipe.compile:
            stack.enter_context(compiling_afresh(eager_draws=not plan.soak))
        if not plan.soak:
            stack.enter_context(paired_randomness(precision.model, device.type))
        yield


class Course:
    """A loop calls `begin` before the first step, and `after_step` after each until `length`."""

    def __init__(
        self,
        recorder: RunRecorder,
        compare_gradients: Callable[[], None],
        validate: Callable[[set[int]], None] = lambda points: None,
        follows: Callable[[str], bool] = lambda name: False,
    ) -> None:
        """`validate` gets the checkpoints that are due, from 1. `follows` knows copied weights."""
        self.length = recorder.plan.steps
        self._recorder, self._plan = recorder, recorder.plan
        self._compare_gradients, self._validate, self._follows = (
            compare_gradients,
            validate,
            follows,
        )
        self._movement: MovementTracker | None = None
        self._disturbed: list[Tensor] = []
        self._has_learned = False
        self._checkpoints_done = 0

    def begin(self) -> None:
        if self._plan.soak or self._movement:
            return
        precision = self._recorder.precision
        self._movement = MovementTracker(precision.model, precision.updater)
        if control := self._plan.control:
            self._disturbed = [w for w in precision.model.parameters() if w.requires_grad]
            disturb(self._disturbed, control.disturbance, control.draw)

    def before_update(self) -> None:
        groups = self._recorder.precision.updater.groups
        self._has_learned |= any(group.get("lr", 1) != 0 for group in groups)

    def after_step(self, *, judges: bool = True) -> None:
        # Where rounding the weights is itself the damage, a control that kept its disturbance
        # would suffer alike, and excuse the recipe. At a rate of 0 it has had no effect yet.
        if (control := self._plan.control) and self._disturbed and self._has_learned:
            disturb(self._disturbed, control.disturbance, control.draw, undo=True)
            self._disturbed = []
        plan, step = self._plan, self._recorder.step_number
        # A script may end before the plan does, which its reference has shown.
        points = [] if plan.soak else checkpoints((plan.reference or plan).steps or plan.steps)
        if step in (1, *points, self.length):
            self._recorder.require_finite_state()
        if judges:
            self._measure(sum(point <= step for point in points))

    def finish(self) -> None:
        """The run has ended without a fault, perhaps early."""
        if self._plan.soak:
            self._recorder.end_soak()
        else:
            self._measure(LIMITS.validations)
            self._recorder.note(weights_moved=self._recorder.health.weights_moved())

    def lengthen(self, *, is_rising: bool = False, at_least: int = 0) -> bool:
        """At the end of a soak: go on while values grow or the rate rises, or to `at_least`."""
        steps, longest = self._plan.steps, LIMITS.longest_soak * self._plan.steps
        if not self._plan.soak:
            return False
        growing = self._recorder.history.warrants_longer_run(first_checkpoint=self.length == steps)
        if growing or is_rising:
            self.length = min(2 * self.length, longest)
        elif at_least <= longest:
            self.length = max(self.length, at_least)
        return self.length > self._recorder.step_number

    def _measure(self, checkpoint: int) -> None:
        recorder, due = self._recorder, set(range(self._checkpoints_done + 1, checkpoint + 1))
        self._checkpoints_done += len(due)
        if due:
            self._validate(due)
        # The reference's length is not known until it has run, so the first is by the plan.
        is_last = LIMITS.validations in due
        wanted = (is_last or recorder.step_number >= checkpoints(self._plan.steps)[0]) + is_last
        while self._movement and self._movement.records < wanted:
            moved = self._movement.record().items()
            recorder.note(
                movement={n: m._replace(follows=m.follows or self._follows(n)) for n, m in moved}
            )
        if self._plan.reference and due & set(LIMITS.same_step_points):
            self._compare_gradients()
