"""A large RNN's results, without its time steps: on the CPU, each step is a dozen ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoprec.tensors.containers import leaves

Make = Callable[[torch.Size, torch.dtype], Tensor]


def in_one_op(make: Make, *args: Any) -> tuple[Tensor, ...]:
    """Takes the arguments of `torch.lstm` and its kin. `make` gives each result and gradient."""
    packed = not isinstance(args[3], bool)  # then the batch sizes come second
    values, states = args[0], list(leaves(args[1 + packed]))
    weights, directions = args[2 + packed], 2 if args[7 + packed] else 1
    output = torch.Size([*values.shape[:-1], directions * states[0].shape[-1]])
    sizes = [output, *(state.shape for state in states)]
    results: tuple[Tensor, ...] = _Skipped.apply(make, sizes, values, *states, *weights)  # type: ignore[no-untyped-call]
    return results


class _Skipped(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, make: Make, sizes: list[torch.Size], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        context.make, context.inputs = make, [(tensor.shape, tensor.dtype) for tensor in inputs]
        # Autocast runs cuDNN's RNNs in fp16, even when asked for bf16.
        dtype = torch.float16 if torch.is_autocast_enabled("cpu") else inputs[0].dtype
        return tuple(make(size, dtype) for size in sizes)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(context.make(*described) for described in context.inputs)
