"""Which linear layers are large enough to gain from fp8, by their shapes in a real step."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from autoprec.core.records import Record
from autoprec.cost.count_step import count_step
from autoprec.cost.placeholders import Placeholders, placeholders_in_use
from autoprec.cost.prediction import estimate
from autoprec.hardware.catalogue import Gpu, all_gpus, match_gpu
from autoprec.hardware.devices import Hardware
from autoprec.recipes.fp8_settings import Fp8
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe
from autoprec.step.layout import Layout, fp8_layers
from autoprec.trials.context import WorkerContext
from autoprec.trials.task import Task

_BF16 = Recipe(precision=Mode.BF16_MIXED)


class Fp8Layers(Record):
    count: int
    """The layers that a step calls, and whose shapes fp8's kernels take."""
    gaining: int
    skip: tuple[str, ...]
    """The others. If none gains, none is left out, or fp8-mixed would be bf16-mixed in disguise."""


class ChooseFp8Layers(Task[Fp8Layers]):
    answer_type: ClassVar = Fp8Layers
    hardware: Hardware
    compiled: bool

    def execute(self, context: WorkerContext) -> Fp8Layers:
        gpu = match_gpu(self.hardware.name) or _most_like(self.hardware)
        with context.numerics(_BF16):
            model, calls = _calls(context)
        called = {name: layer for name, layer in model.named_modules() if layer in calls}

        def gains(layer: Any) -> bool:
            shapes = (((rows, *layer.weight.shape), n) for rows, n in calls[layer].items())
            return sum(n * _saved_ms(gpu, self.compiled, *shape) for shape, n in shapes) > 0

        losing = tuple(name for name, layer in called.items() if not gains(layer))
        gaining = len(called) - len(losing)
        return Fp8Layers(count=len(called), gaining=gaining, skip=losing if gaining else ())


def _calls(context: WorkerContext) -> tuple[nn.Module, dict[nn.Module, Counter[int]]]:
    """For each layer, how often it is called on each number of rows."""
    calls: dict[nn.Module, Counter[int]] = defaultdict(Counter)

    def note(layer: nn.Module, args: Any, output: Tensor) -> None:
        calls[layer][output.shape[:-1].numel()] += 1

    with ExitStack() as stack:
        stack.enter_context(context.at_full_size())
        steps = context.sample_steps(_BF16, context.counted_passes)[: context.counted_passes]
        model = steps[0].precision.model
        for layer in fp8_layers(model, Fp8(), ()):
            stack.enter_context(layer.register_forward_hook(note))
        with _without_arithmetic(context.device), torch.no_grad():
            for step in steps:
                step.forward(step.prepare())
    return model, calls


@contextmanager
def _without_arithmetic(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        if device.type == "cpu":  # on a GPU, one forward pass is quick enough
            stack.enter_context((placeholders_in_use() or Placeholders()).counting())
        yield


@cache
def _saved_ms(gpu: Gpu, compiled: bool, rows: int, outputs: int, inputs: int) -> float:
    """Of the GPU's time, in one forward and backward pass of such a layer by itself."""

    def device_ms(recipe: Recipe) -> float:
        with (placeholders_in_use() or Placeholders()).counting():
            layer = nn.Linear(inputs, outputs, bias=False, device="cpu")
            batch = torch.empty(rows, inputs, dtype=torch.bfloat16, device="cpu").requires_grad_()
            gradient = batch.new_empty(rows, outputs)
            layout = Layout(recipe, layer)
            layout.install()
            counts = count_step(
                layer,
                [],
                [lambda: layout.training()(layer)(batch)],
                lambda output: output.backward(gradient),
                lambda: None,
                batch=batch,
                batch_size=rows,
                tf32=True,
                like_cuda=True,
                compiled=compiled,
            )
        return estimate(counts, gpu).device_ms

    return device_ms(_BF16) - device_ms(Recipe(precision=Mode.FP8_MIXED))


def _most_like(hardware: Hardware) -> Gpu:
    """For a card that the catalogue lacks."""
    with_fp8 = [gpu for gpu in all_gpus() if gpu.fp8_tflops]
    return min(with_fp8, key=lambda gpu: abs(gpu.capability[0] - hardware.capability[0]))
