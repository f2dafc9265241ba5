"""torch's private names. One that is gone raises: on import, or where an object's is first read."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, nn, overrides
from torch.autograd.graph import _engine_run_backward
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext

# A module's own dictionaries. Unlike the public iterators, they can be written to.
weight_slots = attrgetter("_parameters")
buffer_slots = attrgetter("_buffers")
child_slots = attrgetter("_modules")
forward_hooks = attrgetter("_forward_hooks")
forward_pre_hooks = attrgetter("_forward_pre_hooks")
backward_hooks = attrgetter("_backward_hooks")
tensor_hooks = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
OF_EVERY_MODULE = frozenset(vars(nn.Module()))
BatchNorm = nn.modules.batchnorm._BatchNorm

version_of = attrgetter("_version")
sparse_values = methodcaller("_values")  # whether or not it is coalesced
sparse_indices = methodcaller("_indices")
sparse_count = methodcaller("_nnz")
swap_insides = torch._C._swap_tensor_impl
has_storage = torch._C._has_storage

running_node = torch._C._current_autograd_node
next_node_number = torch._C._autograd._get_sequence_nr
node_number = methodcaller("_sequence_nr")
is_jit_tracing = torch._C._is_tracing

TorchDispatchMode = _python_dispatch.TorchDispatchMode
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
is_wrapper_subclass = _python_dispatch.is_traceable_wrapper_subclass_type
OpOverload = torch._ops.OpOverload
schema_of = attrgetter("_schema")
no_torch_function: Any = torch._C._disabled_torch_function_impl

without_dispatch_modes = torch._C._DisableTorchDispatch
without_instruments = _python_dispatch._disable_current_modes  # tensor subclasses still work
without_function_modes = torch._C.DisableTorchFunction
without_any_autocast = torch._C._DisableAutocast

_CPU_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def next_hook_number() -> int:
    """Other once any hook has been registered."""
    return torch.utils.hooks.RemovableHandle.next_id


def without_autocast() -> Any:
    """The CPU's."""
    return torch._C._ExcludeDispatchKeyGuard(_CPU_AUTOCAST)


def is_composite(op: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE))


def decomposed(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def custom_function_call() -> Callable[..., Any]:
    """`Function.apply` as it is now, with the class as its first argument."""
    stock = vars(torch.autograd.Function)["apply"]

    def apply(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        return stock.__get__(None, kind)(*args, **kwargs)

    return apply


def op_call_name(op: Any, *args: Any) -> str | None:
    """Of an overload or a packet of them. None for torch's own."""
    name: str = op._name if isinstance(op, OpOverload) else op._qualified_op_name
    return None if name.startswith(("aten::", "prim", "profiler::", "c10d::")) else name


def wrapper_like(
    kind: type[Tensor], inner: Tensor, dtype: torch.dtype, device: torch.device
) -> Any:
    """An instance of a tensor subclass that has no memory of its own."""
    return Tensor._make_wrapper_subclass(
        kind, inner.shape, inner.stride(), inner.storage_offset(), dtype=dtype, device=device
    )


def fake_tensors() -> Any:
    """The module, which takes a second to import."""
    from torch._subclasses import fake_tensor

    return fake_tensor


def is_built(module: nn.Module) -> bool:
    """False for one whose `__init__` has not yet got to `nn.Module`'s."""
    return "_modules" in vars(module)


def is_bare(module: nn.Module) -> bool:
    """It has neither weights nor parts, as most losses have not."""
    return not (len(module._parameters) or len(module._modules))


def storage_owner(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_transforming() -> bool:
    """Inside `vmap` or `torch.func.grad`, whose tensors cannot be kept."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def is_captured_or_traced() -> bool:
    """By a CUDA graph, TorchScript or `torch.func`."""
    is_captured = torch.cuda._initialized and torch.cuda.is_current_stream_capturing()
    return is_captured or is_jit_tracing() or is_transforming()


def is_plain_backward(loss: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether `torch.autograd.backward` has got these from an fp32 scalar's `backward()`."""
    is_scalar = type(loss) is Tensor and not loss.ndim and loss.dtype == torch.float32
    has_defaults = len(args) == 3 and args[0] is None and not (args[1] or args[2])
    is_whole = len(kwargs) == 1 and kwargs.get("inputs", ()) is None
    return is_scalar and has_defaults and is_whole and loss.requires_grad and not is_transforming()


def backward_times(loss: Tensor, factor: float) -> None:
    """`(factor * loss).backward()` for a plain scalar. As its gradient, the factor takes no op."""
    gradient = torch.scalar_tensor(factor, dtype=loss.dtype, device=loss.device)
    _engine_run_backward(
        (loss,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def is_in_a_custom_function() -> bool:
    """Such as reentrant checkpointing, which turns gradients off for a call that trains."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class PausableMode(overrides.TorchFunctionMode):
    """A subclass passes calls straight on unless it `is_on`."""

    is_on = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """If it is the innermost mode, it then costs nothing."""
        is_innermost = overrides._get_current_function_mode() is self
        was_on, self.is_on = self.is_on, False
        try:
            with overrides._pop_mode_temporarily() if is_innermost else nullcontext():
                yield
        finally:
            self.is_on = was_on


def add_outermost_mode(mode: overrides.TorchFunctionMode) -> None:
    """Outside any that a `with` block will leave. The default device's must stay outside it."""
    stack = overrides._get_current_function_mode_stack()
    place = int(bool(stack) and isinstance(stack[0], DeviceContext))
    _set_modes([*stack[:place], mode, *stack[place:]])


def remove_mode(mode: overrides.TorchFunctionMode) -> bool:
    """False if it is not there, as while it is handling a call."""
    stack = overrides._get_current_function_mode_stack()
    _set_modes([other for other in stack if other is not mode])
    return mode in stack


def _set_modes(modes: list[overrides.TorchFunctionMode]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        overrides._pop_mode()
    for mode in modes:
        overrides._push_mode(mode)


class without_fast_path:
    """In inference, it runs a whole transformer layer as one op, past its submodules."""

    def __enter__(self) -> None:
        self._before = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)

    def __exit__(self, *error: object) -> None:
        torch.backends.mha.set_fastpath_enabled(self._before)


state_dict_hooks = attrgetter("_optimizer_state_dict_post_hooks")


def is_step_watched(optimizer: Optimizer) -> bool:
    """By a hook or a profiler. If not, torch's wrapper around `step` only takes time."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    shared = _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    return bool(own or shared) or torch.autograd.profiler._is_profiler_enabled


@contextmanager
def step_hooks_run_once(optimizer: Optimizer) -> Iterator[None]:
    """Around the whole block, however often the optimizer steps in it."""
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    for hook in before.values():
        hook(optimizer, (optimizer,), {})
    optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = {}, {}
    try:
        yield
    finally:
        optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = before, after
    for hook in after.values():
        hook(optimizer, (optimizer,), {})


def scheduler_parts(scheduler: Any) -> list[Any]:
    chains = torch.optim.lr_scheduler.SequentialLR, torch.optim.lr_scheduler.ChainedScheduler
    return list(scheduler._schedulers) if isinstance(scheduler, chains) else []


def copy_of_scheduler(scheduler: Any, optimizer: Any) -> Any:
    twin = copy.copy(scheduler)
    twin.optimizer = optimizer
    if parts := scheduler_parts(scheduler):
        twin._schedulers = [copy_of_scheduler(part, optimizer) for part in parts]
    return twin


def with_fresh_workers(loader: torch.utils.data.DataLoader[Any]) -> Any:
    """A copy that shares no persistent workers with it."""
    loader = copy.copy(loader)
    loader._iterator = None
    return loader
