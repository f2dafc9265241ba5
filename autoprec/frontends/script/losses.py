"""What a script calls `backward` on: its separate losses, and the calls that feed them."""

from collections import defaultdict
from dataclasses import dataclass, field

from torch import Tensor, nn

from autoprec.core.user_code import calling_line
from autoprec.frontends.script.capture import Pass
from autoprec.frontends.script.curve import curve
from autoprec.frontends.script.models import Models
from autoprec.recipes.calls import Call
from autoprec.taping.provenance import DRAWN
from autoprec.verdict.limits import LIMITS
from autoprec.verdict.runs import Curve

_Optimizers = tuple[int, ...]


@dataclass
class _Seen:
    line: str | None
    optimizers: set[int]
    """Those that train the module."""
    learns: bool
    """It is trained, or is a copy of a model that is."""


@dataclass
class _Loss:
    line: str | None
    sources: set[Call | str] = field(default_factory=set)
    by_step: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))


class Losses:
    """Passes are of one loss if their gradients reach the same optimizers."""

    def __init__(self, models: Models) -> None:
        self.compared: dict[Call, None] = {}
        self._models = models
        self._seen: dict[Call, _Seen] = {}
        self._losses: dict[_Optimizers, _Loss] = {}

    @property
    def left_alone(self) -> tuple[str, ...]:
        """The lines of the calls that feed no loss."""
        lines = (seen.line for call, seen in self._seen.items() if call not in self.compared)
        return tuple(dict.fromkeys(filter(None, lines)))

    @property
    def has_moving_target(self) -> bool:
        return any(map(self._moves, self._losses))

    @property
    def curves(self) -> tuple[Curve, ...]:
        """One for each loss, if there are several. A sum could hide one behind another."""
        found = tuple(
            Curve(
                optimizers=key,
                line=loss.line,
                points=curve(list(loss.by_step.values()), len(loss.by_step)),
                moving_target=self._moves(key),
            )
            for key, loss in self._losses.items()
            if len(loss.by_step) >= LIMITS.validations
        )
        return found if len(found) > 1 else ()

    def note_call(self, call: Call, module: nn.Module) -> None:
        if call not in self._seen:
            optimizers = set(self._optimizers_of(set(module.parameters())))
            is_a_copy = self._models.is_in_a_copy(f"{self._models.name_of(module)}.")
            self._seen[call] = _Seen(calling_line(), optimizers, bool(optimizers) or is_a_copy)

    def is_evaluation(self, call: Call) -> bool:
        """As opposed to training, or a teacher's or a rollout's part in it."""
        is_training = call.gradients and call.training
        return not is_training and call not in self.compared and self._seen[call].learns

    def note_pass(self, found: Pass, step: int, value: float) -> None:
        """`value` is the loss in fp32."""
        loss = self._losses.setdefault(self._optimizers_of(found.weights), _Loss(found.site))
        loss.by_step[step] += value
        handlings = (node.handling for node in found.step.nodes)
        replayed = [how.call for how in handlings if how.call and not how.left_alone]
        loss.sources.update(replayed, found.sources)
        # A rollout is not replayed, but its model is. A frozen model's stored results are neither.
        stored = [
            call for call, seen in self._seen.items() if seen.learns and call in found.sources
        ]
        self.compared.update(dict.fromkeys([*replayed, *stored]))

    def _moves(self, key: _Optimizers) -> bool:
        """Whether it rests on a model's own actions or targets, or on one with another loss."""
        rivals = {optimizer for other in self._losses if other != key for optimizer in other}
        sources = self._losses[key].sources
        return DRAWN in sources or any(
            seen.optimizers & rivals or (seen.learns and not call.gradients)
            for call, seen in self._seen.items()
            if call in sources
        )

    def _optimizers_of(self, weights: set[Tensor]) -> _Optimizers:
        return tuple(
            number
            for number, optimizer in enumerate(self._models.optimizers)
            if any(not weights.isdisjoint(group["params"]) for group in optimizer.param_groups)
        )
