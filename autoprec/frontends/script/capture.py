"""Following a script's steps, and keeping each of its passes in a form that can be replayed."""

import atexit
import inspect
import os
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoprec.core.errors import AutoprecError
from autoprec.core.user_code import calling, calling_line, is_user_file
from autoprec.frontends.script.half_only import HalfOnly
from autoprec.frontends.script.hooks import Backward, Hooks
from autoprec.frontends.script.link import Link
from autoprec.frontends.script.model_calls import ScriptLayout
from autoprec.frontends.script.replayed_pass import ScriptStep, set_aside
from autoprec.frontends.script.script_context import ScriptContext
from autoprec.frontends.script.seeding import reseed
from autoprec.frontends.script.sharding import is_made_by_all_ranks
from autoprec.process.heap import return_large_blocks
from autoprec.recipes.calls import Call
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe
from autoprec.step import half_base, ranks
from autoprec.step.compiled import only_recipes_compile
from autoprec.step.rounds import EndedByAnother, rounds
from autoprec.taping.graph import Output, leaves_of
from autoprec.taping.handling import Handling
from autoprec.taping.provenance import Sources
from autoprec.taping.tape import Tape
from autoprec.tensors.batches import tensors_in
from autoprec.torch_compat import targets
from autoprec.torch_compat.cuda_on_cpu.cuda_api import redirect_cuda
from autoprec.torch_compat.internals import is_transforming
from autoprec.torch_compat.patching import Function
from autoprec.trials.allowances import Saving
from autoprec.trials.health import Health
from autoprec.trials.replayable import StepKind
from autoprec.trials.taped_step import frozen_weights

# An evaluation may keep its results, and must not thereby keep a copy of all its batches.
_CALLS_KEPT_WITHOUT_GRADIENTS = 8
_RECENT_CALLS = 8
_LONGEST_ACCUMULATION = 1024


class Pass(NamedTuple):
    """One call of `backward`."""

    step: ScriptStep
    loss: float
    site: str | None
    weights: set[Tensor]
    """Those that get a gradient."""
    sources: Sources


class Capture(Hooks):
    """A subclass says when it has seen enough, by raising, and then gives its answer."""

    def __init__(
        self,
        link: Link,
        recipe: Recipe,
        seed: int,
        *,
        strict: bool,
        compared: Iterable[Call] | None = None,
    ) -> None:
        self.strict = strict
        super().__init__(recipe, compared=compared, trial_steps=0)
        self.reduces_all = compared is None
        self.link, self.seed = link, seed
        self.context = ScriptContext(self, link.request.setup, link.report)
        self.emulated = self.context.setup.emulated is not None
        allowances = link.request.task.allowances
        self.half_only = HalfOnly(allowances.half_only, discovers=recipe.precision is Mode.FP32)
        ScriptLayout.offloads = allowances.saving >= Saving.ACTIVATIONS_ON_HOST
        half_base.state.includes_trained = allowances.saving >= Saving.WEIGHTS_AS_LOADED
        self.numerics = ExitStack()
        self.recent_calls: deque[ScriptStep] = deque(maxlen=_RECENT_CALLS)
        """Since the last backward pass."""
        self.passes = self.steps = 0
        """A step ends with an update of the optimizer that has made the most."""
        self.compiles = self.has_begun = False
        self._tape = Tape(
            self.models.is_weight, lambda: self.has_begun or bool(self.models.optimizers)
        )
        self._updates = Counter[int]()
        self._calls_without_gradients = 0
        self._untouched: Health | None = None
        self._scripts_error: BaseException | None = None
        self._is_bystander = False

    def install(self) -> None:
        patches, setup = self.patches, self.context.setup
        if setup.emulated:
            patches.enter_context(redirect_cuda(setup.emulated, is_user_file))
        patches.enter_context(only_recipes_compile())
        patches.wrap(targets.COMPILE, self._noting_compilation)
        super().install()
        self.numerics.enter_context(self.context.arithmetic(strict=self.strict))
        torch.set_num_threads(self.context.threads)
        reseed(patches, self.seed)
        self._watch_for_the_end()
        self.half_only.install(patches)
        self._tape.install(patches)
        self.watch_weight_reads()

    def on_call(self, step: ScriptStep, call: Callable[[], Any]) -> Any:
        return call()

    def on_backward(self, found: Pass, backward: Callable[[], None]) -> None:
        backward()

    def on_update(self, optimizer: Optimizer, update: Callable[[], Any]) -> None:
        super().step(optimizer, update)

    def on_step_end(self) -> None:
        raise NotImplementedError

    def conclude(self, error: BaseException | None) -> NoReturn:
        """`error` is None if the script has come to its own end."""
        raise NotImplementedError

    def follow(self) -> NoReturn:
        """Another rank concludes, and needs this one's shards."""
        raise NotImplementedError

    def on_any_call(self, module: nn.Module, how: Handling, args: Any) -> None:
        """Also for one that cannot be replayed by itself, as within a custom Function."""

    def call(self, module: nn.Module, args: Any, kwargs: Any, how: Handling) -> Any:
        is_shared = is_made_by_all_ranks(module) and not self._is_bystander

        def run() -> Any:
            self.on_any_call(module, how, (args, kwargs))
            self.meet(is_shared=is_shared)
            returned = self._as_the_scripts(lambda: Hooks.call(self, module, args, kwargs, how))
            if provenance := self._tape.provenance:
                own = {how.call} if how.call and not how.left_alone else set()
                provenance.add(
                    tensors_in(returned), provenance.of(tensors_in([args, kwargs])) | own
                )
            return returned

        if not self._tape.is_on:
            return run()
        if is_transforming():
            raise AutoprecError(
                f"{calling_line()}: a model is called inside a torch.func transform, where its "
                "step cannot be replayed; write a model file, as `autoprec init` does"
            )
        with self._tape.paused(), self._in_step(is_shared=is_shared):
            kind = StepKind.TRAINING if torch.is_grad_enabled() else StepKind.VALIDATION
            if kind is StepKind.VALIDATION:
                self._calls_without_gradients += 1
                if self._calls_without_gradients % _CALLS_KEPT_WITHOUT_GRADIENTS == 0:
                    self._tape.cut()
                    self.link.report(0)
            node = self._tape.node_for(module, args, kwargs)
            node.handling = how
            step = self._replayable(kind, [Output(node, None)], is_loss=False)
            self.recent_calls.append(step)
            return self.on_call(step, partial(self._tape.run, node, args, kwargs, run))

    def backward(self, loss: Tensor, backward: Backward) -> None:
        if self._is_bystander:
            return super().backward(loss, backward)
        with self._tape.paused(), self._in_step():
            self._begin()
            self._require_a_model()
            self._require_an_optimizer()
            origin, site = self._tape.origin(loss), calling_line()
            step = self._replayable(StepKind.TRAINING, [origin] if origin else [], is_loss=True)
            if not origin or any(constant.hides_weights for constant in step.constants):
                step = self.without_loss()
                self._tape.on_gradient = partial(step.keep_cotangent, self.precision.loss_scale)
            sources = self._tape.provenance.of([loss]) if self._tape.provenance else frozenset()
            self.passes += 1

            def run() -> None:
                self.meet()
                self._as_the_scripts(lambda: Hooks.backward(self, loss, backward))
                self._tape.on_gradient = None
                self.link.report(1)

            self.on_backward(Pass(step, loss.item(), site, leaves_of(loss), sources), run)
            self.recent_calls.clear()
            self._tape.cut()
        return None

    def step(self, optimizer: Optimizer, update: Callable[[], Any]) -> None:
        if self._is_bystander:
            return super().step(optimizer, update)
        with self._tape.paused(), self._in_step():
            if not self.passes:
                raise AutoprecError(
                    f"{calling_line()}: the optimizer steps on gradients that no call of "
                    "backward() made, so there is no loss to scale or to judge"
                )
            self.on_update(optimizer, update)
            self._tape.cut()
            self._calls_without_gradients, self._scripts_error = 0, None
            self._updates[id(optimizer)] += 1
            if self._updates[id(optimizer)] > self.steps:
                self.steps += 1
                self.on_step_end()
        return None

    def adopt(self, module: nn.Module | None) -> None:
        with self._tape.paused():
            self._begin()
            super().adopt(module)

    def reduce(self, module: nn.Module) -> None:
        with self._tape.paused():
            super().reduce(module)

    def replicate(self, module: nn.Module) -> None:
        with self._tape.paused():
            super().replicate(module)

    def before_sharding(self, *, is_first: bool) -> bool:
        if is_first:
            rounds.use_own_group()
            # Replays still need it when the script has ended.
            self.patches.set(targets.END_OF_GROUP, lambda *args, **kwargs: None)
        return super().before_sharding(is_first=is_first)

    def meet(self, *, is_shared: bool = True) -> None:
        """Before a collective, or a change of the shards: another rank may be replaying."""
        if is_shared and self.sharding.needs_meetings:
            rounds.meet()

    def install_recipe(self) -> None:
        with self._tape.paused():
            super().install_recipe()
        self._tape.device = self.precision.layout.device
        if self.precision.layout.has_half_base:
            return_large_blocks()

    def without_loss(self) -> ScriptStep:
        """The latest calls by themselves, for a pass whose loss cannot be replayed."""
        calls = [call for call in self.recent_calls if call.kind is StepKind.TRAINING]
        outputs = [output for call in calls for output in call.outputs]
        return self._replayable(StepKind.TRAINING, outputs, is_loss=False)

    def calls_behind(self, error: BaseException) -> list[ScriptStep]:
        """What a replay needs, to meet an exception of the script's again."""
        node = self._tape.node_that_raised(error)
        if node is None:
            return list(self.recent_calls)
        kind = StepKind.TRAINING if node.with_gradients else StepKind.VALIDATION
        return [self._replayable(kind, [Output(node, None)], is_loss=False)]

    def no_update(self) -> AutoprecError:
        """For a script that has called `backward`, and no optimizer's `step`."""
        if self._untouched and self._untouched.weights_moved():
            return AutoprecError(
                "the script updates its weights with no optimizer, so an update cannot be counted, "
                "or skipped when its gradients overflow; use one from torch.optim, such as SGD"
            )
        return AutoprecError(
            f"the script never trains: no optimizer's step() followed {self.passes:,} "
            f"call{'s' * (self.passes != 1)} of backward()"
        )

    def refuse(self, error: AutoprecError) -> NoReturn:
        self._end(error)

    @contextmanager
    def hook(self) -> Iterator[None]:
        """The script gets only its own exceptions. Any other ends the trial."""
        try:
            with self.own_work():
                yield
        except Exception as error:
            if error is self._scripts_error or self._is_bystander:
                raise
            self._end(error)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For replays."""
        with self._tape.paused(), set_aside(self):
            yield

    def _end(self, error: BaseException | None) -> NoReturn:
        self.link.rank = ranks.rank() or self.link.rank
        with self.own_work(), self._tape.paused():
            if self.sharding.is_used and not _is_to_conclude(error):
                self.follow()
            try:
                self.conclude(error)
            except Exception as own:  # or the script would be blamed for it
                self.link.answer(partial(raise_, own))
                self.link.wait_for_the_end()

    def _in_step(self, *, is_shared: bool = True) -> AbstractContextManager[object]:
        return rounds.meeting() if is_shared and self.sharding.needs_meetings else nullcontext()

    def _begin(self) -> None:
        self.has_begun = True
        self.link.rank = ranks.rank()

    def _replayable(self, kind: StepKind, outputs: list[Output], *, is_loss: bool) -> ScriptStep:
        is_training = kind is StepKind.TRAINING
        frozen = frozen_weights(self.models)
        position = self.passes if is_training else None
        return ScriptStep(
            self.precision, kind, outputs, is_loss, position, self.link.report, frozen, hooks=self
        )

    def _require_a_model(self) -> None:
        if not self.passes and not self.recent_calls:
            raise AutoprecError(
                f"{calling_line()}: this loss comes from no call of an nn.Module with weights, "
                "and those calls are what a recipe applies to; call `model(x)`, and not "
                "`model.forward(x)`"
            )

    def _require_an_optimizer(self) -> None:
        if self.steps:
            return
        self._untouched = self._untouched or Health(self.models)
        # With an optimizer at hand, a weight that moves may be a codebook, between two batches.
        is_by_hand = not self.models.optimizers and self._untouched.weights_moved()
        if is_by_hand or self.passes >= _LONGEST_ACCUMULATION:
            raise self.no_update()

    def _as_the_scripts(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Exception as error:
            self._scripts_error = error
            raise

    def _noting_compilation(self, stock: Function) -> Function:
        def compile_(model: Any = None, **options: Any) -> Any:
            # Libraries compile helpers of their own as they are imported.
            file = getattr(getattr(inspect.unwrap(model), "__code__", None), "co_filename", "<>")
            is_a_model = isinstance(getattr(model, "__self__", model), nn.Module)
            self.compiles |= (is_a_model or is_user_file(file)) and not options.get("disable")
            return stock(model, **options)

        return compile_

    def _watch_for_the_end(self) -> None:
        failures: list[BaseException] = []

        def wrap_exit(stock: Function) -> Function:
            def exit_(status: Any = None, /) -> None:
                if status:
                    problem = sys.exc_info()[1] or Exit(f"sys.exit({status!r})")
                    failures.append(problem)
                stock(status)

            return exit_

        def at_exit() -> None:
            failure = next(iter(failures), None) or getattr(sys, "last_value", None)
            # A launcher, or a helper that only calls a model, has nothing to say.
            if not self._is_bystander and (self.passes or (failure and self.has_begun)):
                sys.stdout.flush()
                self._end(ScriptFailed(failure) if failure else None)

        def in_a_fork() -> None:  # such as a DataLoader's worker
            self._is_bystander = self.has_begun
            self._tape.is_on = not self.has_begun

        self.patches.wrap("sys:exit", wrap_exit)
        atexit.register(at_exit)
        os.register_at_fork(after_in_child=in_a_fork)


def _is_to_conclude(error: BaseException | None) -> bool:
    has_raised = isinstance(error, ScriptFailed | AutoprecError)
    return not isinstance(error, EndedByAnother) and rounds.end(has_raised=has_raised)


def raise_(error: BaseException) -> NoReturn:
    if isinstance(error, ScriptFailed):
        with calling("the script"):
            raise error.error
    raise error


class Exit(Exception):
    """In place of SystemExit, which would end autoprec's own work too."""


class ScriptFailed(Exception):
    """The script ended with this exception, or with an exit status other than 0."""

    def __init__(self, error: BaseException) -> None:
        super().__init__()
        self.error = error
