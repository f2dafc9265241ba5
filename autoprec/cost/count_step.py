"""Counting one training step: its kernels, FLOPs, memory traffic and peak memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoprec.cost.counter import Counter
from autoprec.cost.flex_attention import count_as_dense
from autoprec.cost.fusion import fuse
from autoprec.cost.like_cuda import counting_like_cuda
from autoprec.cost.live_memory import Block
from autoprec.cost.op_counts import Kernel, OpCounts, Size
from autoprec.tensors.batches import tensors_in
from autoprec.torch_compat.internals import without_fast_path
from autoprec.torch_compat.patching import Patches


def count_step(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    forwards: Sequence[Callable[[], Tensor]],
    backward: Callable[[Tensor], None],
    update: Callable[[], None],
    *,
    batch: Any,
    batch_size: int,
    tf32: bool,
    like_cuda: bool,
    compiled: bool = False,
) -> OpCounts:
    """Run one training step, and describe it as it will be once the optimizer has its state.

    `tf32`: the card has TF32, so fp32 work counts as TF32 where torch's switches allow it.
    `like_cuda`: the step runs on the CPU, but is counted as CUDA would run it.
    `compiled`: the step runs eagerly, but the model's calls and their backward passes are counted
    as torch.compile would run them. Memory is still the eager step's.

    The tensors may be fake or on the meta device, since only their shapes are looked at.
    Any other work that only a first step does is counted, so get it done beforehand.
    """
    counter = Counter(model, tf32=tf32)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    stepped = [weight for group in groups for weight in group["params"]]
    for tensor in counter.on_device([*model.parameters(), *model.buffers(), *stepped]):
        counter.memory.add(tensor, batched=False)
    _state_blocks(counter, optimizers)
    _add_batch(counter, batch)
    with Patches() as stack:
        count_as_dense(stack)
        for optimizer in optimizers:
            stack.enter_context(_following(optimizer, counter))
        if like_cuda:
            stack.enter_context(counting_like_cuda(counter, optimizers))
        if compiled:
            stack.enter_context(counter.region.following())
        with counter:
            for forward in forwards:
                counter.phase = "forward"
                loss = forward()
                counter.phase = "backward"
                backward(loss)
            counter.phase = "update"
            update()
    state = _state_blocks(counter, optimizers)
    return OpCounts(
        batch_size=max(batch_size, 1),
        kernels=_steady_kernels(counter, state),
        live_bytes=counter.memory.peaks(lasting=state),
        sample_tokens=_sample_tokens(model, batch),
    )


def count_flops(model: nn.Module, forward: Callable[[], Any]) -> float:
    """The matmul, convolution, attention and RNN FLOPs of a forward pass."""
    counter = Counter(model, tf32=False)
    with without_fast_path(), counter:
        forward()
    return sum(kernel.flops.total for kernel in counter.kernels)


def _sample_tokens(model: nn.Module, batch: Any) -> int | None:
    """If it embeds rows of integers."""
    rows = (t for t in tensors_in(batch) if t.ndim == 2 and t.dtype in (torch.int32, torch.int64))
    embeds = any(isinstance(module, nn.Embedding) for module in model.modules())
    return next((tensor.shape[1] for tensor in rows if embeds), None)


def _add_batch(counter: Counter, batch: Any) -> None:
    """A batch may be a slice of a whole data set, of which only the slice counts."""
    tensors = counter.on_device(tensors_in(batch))
    for tensor in tensors:
        storage = tensor.untyped_storage()
        used = sum(other.nbytes for other in tensors if other.untyped_storage() is storage)
        counter.memory.add(tensor, batched=True, nbytes=min(used, storage.nbytes()))


def _state_blocks(counter: Counter, optimizers: Sequence[Optimizer]) -> set[Block]:
    state = counter.on_device(tensors_in([list(each.state.values()) for each in optimizers]))
    return {counter.memory.add(tensor, batched=False) for tensor in state}


@contextmanager
def _following(optimizer: Optimizer, counter: Counter) -> Iterator[None]:
    with (
        optimizer.register_step_pre_hook(lambda *_: setattr(counter, "in_optimizer", True)),
        optimizer.register_step_post_hook(lambda *_: setattr(counter, "in_optimizer", False)),
    ):
        yield


def _steady_kernels(counter: Counter, state: set[Block]) -> tuple[Kernel, ...]:
    """Without the kernels that set up the optimizer's state, which only the first step runs."""
    made = {block: counter.made_by[block] for block in state if block in counter.made_by}
    ops = {index: counter.kernels[index].op for index in made.values()}
    set_up = {i for i, op in ops.items() if op.endswith(("zeros", "zeros_like", "full_like"))}
    # Momentum starts as a copy of the gradient. Later it is scaled (a read and a write) and the
    # gradient is added to it (two reads and a write).
    momentum = {block: index for block, index in made.items() if ops[index] == "clone"}
    set_up.update(momentum.values())
    kernels = [kernel for index, kernel in enumerate(counter.kernels) if index not in set_up]
    if counter.flows:
        kernels = fuse(kernels, [flow for i, flow in enumerate(counter.flows) if i not in set_up])
    if nbytes := sum(block.nbytes for block in momentum):
        kernels += [
            Kernel("_foreach_mul", Size(2 * nbytes), in_update=True, host_ops=len(momentum)),
            Kernel("_foreach_add", Size(3 * nbytes), in_update=True, host_ops=len(momentum)),
        ]
    return tuple(kernels)
