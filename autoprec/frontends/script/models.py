"""All of a script's models and optimizers, seen as one model."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from autoprec.frontends.script.discovery import copy_in, is_built_like, live_models, variable_names
from autoprec.frontends.script.refusals import require_one_piece
from autoprec.torch_compat.dtensors import is_sharded

# A search of the heap takes a while, and a script may copy a model at every step.
_MOST_SEARCHES = 20


class Models(nn.Module):
    """If one model is trained, its modules keep their own names. Any other's start with its name.

    It holds them weakly, so that a long run can still free a model that it has done with.
    """

    def __init__(self) -> None:
        super().__init__()
        self._roots: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._known: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._identities: set[int] = set()
        self._bare_weights: Any = WeakIdKeyDictionary()
        self.on_dropped: Callable[[], None] = lambda: None
        """Told when the script has freed a model."""
        self._searches = 0
        self._main: str | None = None
        self._originals: dict[str, str] = {}
        self._loose: list[tuple[str, Tensor]] = []
        self.are_out_of_date = False
        self._have_stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._retired: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._early: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._is_training = self.has_replicas = self.are_untouched = False
        self._replicated: Any = WeakIdKeyDictionary()
        self._is_trained: Any = WeakIdKeyDictionary()
        self.reduced: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        """Those whose calls run under the recipe. The weights of no other are changed."""
        self.trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    @property
    def optimizers(self) -> list[Optimizer]:
        return [optimizer for reference in self._optimizers if (optimizer := reference())]

    @property
    def has_optimizer(self) -> bool:
        return bool(self._optimizers and (self._optimizers[-1]() or self.optimizers))

    @property
    def optimizers_in_use(self) -> list[Optimizer]:
        """Of two that wrap one another, as in SAM or Lookahead, the one that the script steps."""
        taken = {w for o in self._have_stepped for group in o.param_groups for w in group["params"]}
        return [
            optimizer
            for optimizer in self.optimizers
            if optimizer in self._have_stepped
            or all(taken.isdisjoint(group["params"]) for group in optimizer.param_groups)
        ]

    def has_stepped(self, optimizer: Optimizer) -> bool:
        return optimizer in self._have_stepped

    def note_step(self, optimizer: Optimizer) -> None:
        self._have_stepped.add(optimizer)
        if not self._is_training:
            self._is_training, self._early = True, weakref.WeakSet(self.modules())

    def late_modules(self) -> list[nn.Module]:
        """Those that have turned up since the first update."""
        return [m for m in self.modules() if m not in self._early] if self._is_training else []

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self.optimizers:
            self._optimizers.append(weakref.ref(optimizer))
        self.are_out_of_date = True
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            if not isinstance(weight, nn.Parameter):
                self._bare_weights[weight] = None

    def is_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or tensor in self._bare_weights

    def stepped(self) -> list[Tensor]:
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return list(dict.fromkeys(weight for group in groups for weight in group["params"]))

    def reduced_weights(self) -> set[Tensor]:
        called = (weight for module in self.reduced for weight in module.parameters())
        settled = (weight for weight, is_reduced in self._replicated.items() if is_reduced)
        return {weight for weight in called if self._replicated.get(weight, True)} | {*settled}

    def may_be_rounded(self) -> set[Tensor]:
        """Only what an optimizer trains. Any other weight may be a moving average, if not yet."""
        stepped = set(self.stepped())
        return {
            weight
            for weight in self.reduced_weights()
            if weight in self._replicated
            or (weight in stepped and self._is_trained.get(weight, weight.requires_grad))
        }

    def note_gradients(self, optimizer: Optimizer) -> bool:
        """At its first step. Whether some weight that could have had a gradient has none."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for weight in weights:
            self._is_trained.setdefault(weight, weight.grad is not None)
        return any(weight.requires_grad and not self._is_trained[weight] for weight in weights)

    def replicate(self, module: nn.Module) -> None:
        """Before DDP wraps it. A cast after that would silently stop gradient averaging."""
        reduced, self.has_replicas = self.reduced_weights(), True
        for weight in filter(lambda weight: weight.requires_grad, module.parameters()):
            self._replicated.setdefault(weight, weight in reduced or not self._is_training)

    def note_sharding(self) -> None:
        """FSDP replaces a model's weights, so they must be looked for again."""
        self.has_replicas = self.are_out_of_date = True

    def are_replicated(self, weights: Iterable[Tensor]) -> bool:
        """Whether DDP or FSDP averages the gradient of any."""
        return any(is_sharded(weight) or weight in self._replicated for weight in weights)

    def name_of(self, module: nn.Module) -> str:
        """A slice of a Sequential has no name, and goes by its parts'."""
        names = {inner: name for name, inner in self.named_modules()}
        if module in names:
            return names[module]
        return "+".join(names.get(child, "") for child in module.children())

    def lasting_parts(self, module: nn.Module) -> list[nn.Module]:
        """Itself, unless it is made anew for each call, as a slice of a Sequential is."""
        if module in self._known or next(module.parameters(recurse=False), None) is not None:
            return [module]
        return [part for child in module.children() for part in self.lasting_parts(child)]

    def may_hold(self, module: nn.Module) -> bool:
        """By identity, since a module that is still being built may have no hash yet."""
        return id(module) in self._identities

    def is_new(self, module: nn.Module) -> bool:
        return module not in self._known and any(
            part not in self._known for part in self.lasting_parts(module)
        )

    def is_reduced(self, module: nn.Module) -> bool:
        return module in self.reduced or all(p in self.reduced for p in self.lasting_parts(module))

    def adopt(self, module: nn.Module | None) -> bool:
        """Take in the model that `module` is part of, the trained models, and copies of those.

        Returns whether anything has changed.
        """
        if not (self.are_out_of_date or (module is not None and self.is_new(module))):
            return False
        self._searches += 1
        self.are_out_of_date = False
        live = live_models() if self._searches <= _MOST_SEARCHES else list(self.children())
        live = [model for model in live if not isinstance(model, Models)]
        stepped, variables = set(self.stepped()), variable_names()
        # A model built from another's layers leaves the rest of that one behind, untrained.
        live.sort(key=lambda model: not stepped >= set(model.parameters()))
        wanted = [model for model in live if model in self._roots.values()]
        for model in live:
            owned = {weight for other in wanted for weight in other.parameters()}
            if not (stepped - owned).isdisjoint(model.parameters()):
                wanted.append(model)
        trained = [model for model in wanted if not stepped.isdisjoint(model.parameters())]
        wanted += [
            m for m in live if m not in wanted and any(copy_in(m, t) is not None for t in trained)
        ]
        if module is not None and not any(module in model.modules() for model in wanted):
            wanted.append(next((model for model in live if module in model.modules()), module))
        self._name(wanted, variables, stepped)
        self._assign_roles(stepped, variables)
        self._known = weakref.WeakSet(self.modules())
        self._identities = set(map(id, self._known))
        return True

    def modules_named(self, names: Iterable[str]) -> tuple[str, ...]:
        """Those that are here so far, and their counterparts in untrained copies.

        A moving average overflows where its original does, but perhaps only after a trial's end.
        """
        present = {name for name, _ in self.named_modules(remove_duplicate=False)}
        found = [name for name in names if name in present]
        for copy, original in self._originals.items():
            prefix = "" if original == self._main else f"{original}."
            found += [f"{copy}.{n.removeprefix(prefix)}" for n in found if n.startswith(prefix)]
        return tuple(name for name in dict.fromkeys(found) if name in present)

    def may_yet_have(self, name: str) -> bool:
        """Whether the script has a model by that name which it has not called so far."""
        waiting = {id(model) for model in live_models() if model not in self._known}
        return any(name.partition(".")[0] == n for i, n in variable_names().items() if i in waiting)

    def is_in_a_copy(self, name: str) -> bool:
        return any(name.startswith(f"{copy}.") for copy in self._originals)

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        memo = set() if memo is None else memo
        if self._main not in self._roots:
            yield "", self
        for name, model in sorted(self._roots.items(), key=lambda item: item[0] != self._main):
            yield from model.named_modules(
                memo, "" if name == self._main else name, remove_duplicate
            )

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        yield from super().named_parameters(*args, **kwargs)
        yield from self._loose

    def children(self) -> Iterator[nn.Module]:
        return iter(list(self._roots.values()))

    def get_submodule(self, target: str) -> nn.Module:
        return dict(self.named_modules(remove_duplicate=False))[target]

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        return {name: t.detach() for name, t in (*self.named_parameters(), *self.named_buffers())}

    def _name(
        self, models: list[nn.Module], variables: dict[int, str], stepped: set[Tensor]
    ) -> None:
        for name, model in list(self._roots.items()):
            if model not in models:  # it has become part of a larger one
                del self._roots[name]
        # In the script's own order, which is the same in every run, as the heap's is not.
        order = {key: place for place, key in enumerate(variables)}
        earlier = dict(self._roots) if self._is_training else {}
        for model in sorted(models, key=lambda model: order.get(id(model), len(order))):
            require_one_piece(model)
            if model in self._roots.values():
                continue
            weakref.finalize(model, self.on_dropped).atexit = False
            base = variables.get(id(model), type(model).__name__)
            is_trained = not stepped.isdisjoint(model.parameters())
            if is_trained and (old := self._predecessor(model, base, earlier)):
                # As in the next fold: it takes over the name, and so the recipe's fp32 modules.
                self._roots[old], model, base = model, earlier.pop(old), f"earlier_{old}"
                self._retired.add(model)
            taken = {name for other in models for name, _ in other.named_children()}
            names = (base if number == 1 else f"{base}_{number}" for number in count(1))
            self._roots[next(n for n in names if n not in {*self._roots, *taken})] = model

    def _predecessor(
        self, model: nn.Module, base: str, earlier: dict[str, nn.Module]
    ) -> str | None:
        alike = [
            name
            for name, other in earlier.items()
            if is_built_like(model, other)
            and other not in self._retired
            and name not in self._originals
        ]
        return base if base in alike else next(iter(alike), None)

    def _assign_roles(self, stepped: set[Tensor], variables: dict[int, str]) -> None:
        roots = {name: model for name, model in self._roots.items() if model not in self._retired}
        trained = [name for name in roots if not stepped.isdisjoint(roots[name].parameters())]
        self.trained = weakref.WeakSet(roots[name] for name in trained)
        candidates = trained or list(roots)[:1]  # the optimizer may be still to come
        self._main = candidates[0] if len(candidates) == 1 else None
        names = {module: name for name, module in self.named_modules()}
        self._originals = {
            names[copy]: original
            for name in roots.keys() - trained
            for original in reversed(trained)
            if (copy := copy_in(roots[name], roots[original])) is not None
        }
        inside = {weight for model in self.children() for weight in model.parameters()}
        loose = (weight for weight in self.stepped() if weight not in inside)
        self._loose = [(variables.get(id(w), f"tensor_{i}"), w) for i, w in enumerate(loose)]
