"""The range of values that each module puts out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from autoprec.tensors.ops import sample_of, tensors_of

_SAMPLE_SIZE = 4096


@contextmanager
def output_ranges(model: nn.Module) -> Iterator[dict[str, tuple[float, float]]]:
    """Per module, the 1st percentile and the largest of its non-zero output magnitudes."""
    names = {id(module): name for name, module in model.named_modules() if name}
    ranges: dict[str, tuple[float, float]] = {}

    def measure(module: nn.Module, inputs: Any, output: Any) -> None:
        tensor = next(tensors_of(output), None)
        if id(module) not in names or tensor is None or not tensor.is_floating_point():
            return
        magnitudes = tensor.detach().abs().nan_to_num(0.0, 0.0)
        sample = sample_of(magnitudes, _SAMPLE_SIZE).float()
        if sample.any():
            low = sample[sample > 0].quantile(0.01)
            ranges[names[id(module)]] = (low.item(), magnitudes.max().item())

    with register_module_forward_hook(measure):
        yield ranges
