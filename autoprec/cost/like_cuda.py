"""Counting a step that runs on the CPU as CUDA would run it.

Where CUDA has one fused op and the CPU may have hundreds of small ones in fp32, the CPU's are
muted and the fused op is counted in their place.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Adafactor, Optimizer

from autoprec.cost.counter import Counter
from autoprec.cost.flops import Product, attention, rnn
from autoprec.cost.traffic import whole
from autoprec.tensors.batches import cast_floats
from autoprec.tensors.ops import tensors_of
from autoprec.torch_compat import targets
from autoprec.torch_compat.patching import Patches

Native = Callable[..., Any]

_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


@contextmanager
def counting_like_cuda(counter: Counter, optimizers: Sequence[Optimizer]) -> Iterator[None]:
    def waiting(tolist: Native) -> Native:
        def counted(tensor: Tensor) -> Any:
            counter.record("tolist", waits=True)  # no op on the CPU; on CUDA, a copy to the host
            return tolist(tensor)

        return counted

    with Patches() as stack:
        stack.replace(targets.ATTENTION, lambda native: partial(_attention, counter, native))
        for target in targets.RNNS:
            stack.replace(target, lambda native: partial(_rnn, counter, native))
        stack.replace(targets.READERS["tolist"], waiting)
        for optimizer, group in ((o, g) for o in optimizers for g in o.param_groups):
            undecided = group.get("foreach", False) is None and not group.get("fused")
            if undecided and not isinstance(optimizer, Adafactor):  # which prefers to save memory
                stack.callback(group.update, foreach=None)
                group["foreach"] = True
        yield


class _Fused(NamedTuple):
    """One call of a fused op."""

    counter: Counter
    inputs: list[Tensor]
    product: Callable[..., Product]
    launches: int = 1
    reread: int = 0
    """Bytes of weights that are read again at later time steps."""
    reserve: int = 0
    """Values kept for the backward pass, beside the inputs and outputs."""

    def stand_for(self, *results: Tensor) -> Any:
        return _Counted.apply(self, *results)  # type: ignore[no-untyped-call]

    def record(self, read: Sequence[Tensor], written: Sequence[Tensor], *, backward: bool) -> None:
        product = self.product(backward=backward)
        self.counter.record(
            product.family + ("_backward" if backward else ""),
            [whole(tensor) for tensor in read],
            [whole(tensor) for tensor in written],
            product,
            launches=self.launches,
            reread=self.reread,
        )


class _Counted(torch.autograd.Function):
    """Passes a muted op's outputs on, and keeps what the fused op would keep for as long."""

    @staticmethod
    def forward(context: Any, fused: _Fused, *results: Tensor) -> tuple[Tensor, ...]:
        counter = fused.counter
        with counter.muted():
            outputs = tuple(result.clone() for result in results)
            made = [*outputs, *tensors_of(results[0].new_empty(fused.reserve))]
        for tensor in tensors_of(made):
            counter.memory.add(tensor, batched=True)
        fused.record(fused.inputs, made, backward=False)
        counter.memory.mark()
        context.save_for_backward(*fused.inputs, *made)
        # Only `save_for_backward` may hold them: it lets go after use, and under checkpointing.
        context.fused, context.inputs = fused._replace(inputs=[]), len(fused.inputs)
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved = context.saved_tensors
        # The inputs' gradients are still to be made, by muted ops, so the inputs stand for them.
        read = [*saved, *tensors_of(gradients), *saved[: context.inputs]]
        context.fused.record(read, [], backward=True)
        return None, *gradients


def _attention(counter: Counter, native: Native, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _as_autocast_would((args, kwargs))
    named = dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | kwargs
    query, key, value = named["query"], named["key"], named["value"]
    if query.is_nested or query.ndim != 4 or query.dtype == torch.float64:
        return native(*args, **kwargs)  # CUDA has no fused kernel for these either
    with counter.muted():
        result = native(*args, **kwargs)
    causal = bool(named.get("is_causal"))
    product = partial(attention, query.shape, key.shape, value.shape, result.dtype, causal=causal)
    inputs = list(tensors_of([*args, *kwargs.values()]))
    return _Fused(counter, inputs, product).stand_for(result)[0]


def _rnn(counter: Counter, native: Native, /, *args: Any) -> Any:
    args = _as_autocast_would(args)
    with counter.muted():
        results = native(*args)
    packed = not isinstance(args[3], bool)  # then the batch sizes come second
    values, state = args[0], args[1 + packed]
    weights, _, layers, _, _, bidirectional = args[2 + packed : 8 + packed]
    steps = len(args[1]) if packed else values.shape[1 if args[8] else 0]
    cells = layers * (2 if bidirectional else 1)
    recurrent = weights[1 :: len(weights) // cells]
    fused = _Fused(
        counter,
        list(tensors_of([values, state, weights])),
        partial(rnn, values.shape, [weight.shape for weight in weights], steps, results[0].dtype),
        # cuDNN's standard algorithm: for each cell and time step, a matmul and a pointwise kernel.
        launches=2 * steps * cells,
        reread=(steps - 1) * sum(weight.nbytes for weight in recurrent),
        # Each token's gates and state.
        reserve=math.prod(values.shape[:-1]) * sum(sum(weight.shape) for weight in recurrent),
    )
    return fused.stand_for(*results)


def _as_autocast_would(values: Any) -> Any:
    """The casts before a fused op are kernels of their own, so they must not be muted with it."""
    if not torch.is_autocast_enabled("cpu"):
        return values
    return cast_floats(values, torch.get_autocast_dtype("cpu"))
