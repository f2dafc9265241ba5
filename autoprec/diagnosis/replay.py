"""Making a pass again, under the tracer and in any precision, without changing the model."""

import math
import traceback
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from autoprec.core.user_code import (
    UserCodeError,
    calling,
    innermost_frame,
    is_out_of_memory,
    source_line,
)
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe
from autoprec.step.gathered import gradients_to
from autoprec.step.gradient_hooks import scaled_by
from autoprec.tensors.ops import sample_of
from autoprec.torch_compat import bulk
from autoprec.torch_compat.internals import without_instruments
from autoprec.tracing.tracer import SAMPLE_SIZE, Op, Tracer
from autoprec.trials.model_state import ModelState, disturb, names_of_weights
from autoprec.trials.replayable import ReplayableStep, StepKind, module_that_raised, strict_fp32
from autoprec.trials.sensitivity import weights_outside
from autoprec.trials.unrounded import unrounded


@dataclass(frozen=True)
class Raised:
    error: BaseException
    module: str | None
    source: str | None
    op: Op | None
    occurrence: int
    """How often that op's line had run before."""
    in_custom_backward: bool


@dataclass
class Trace:
    scale: float
    mode: Mode = Mode.FP32
    ops: list[Op] = field(default_factory=list)
    loss: float = math.nan
    """For a call of `evaluate`, minus its score."""
    raised: Raised | None = None
    spoiled: Op | None = None
    """The op that wrote a non-finite loss or gradient, if there is one."""
    gradients: dict[str, tuple[Tensor, int]] = field(default_factory=dict)
    """For each parameter, a sample of its scaled gradient and its size."""

    writers: dict[str, Op] = field(default_factory=dict)
    """For each weight or buffer that the pass itself updates, the op that last did."""

    @property
    def clean(self) -> bool:
        return self.raised is None and self.spoiled is None and math.isfinite(self.loss)


def replay(
    step: ReplayableStep,
    recipe: Recipe | None,
    *,
    scale: float | None = None,
    keep_samples: bool = False,
    disturbance: float = 0.0,
    spared: Collection[str] = (),
) -> Trace:
    """With no recipe, in strict fp32. With a loss scale, backward too.

    The modules that are `spared` get no `disturbance`.
    """
    model = step.precision.model
    # The tracer cannot see into torchao's tensors. fp8 has a diagnosis of its own.
    layout = step.precision.layout.under((recipe or Recipe()).replace(fp8=None))
    trace = Trace(scale or 1.0, layout.mode)
    tracer = Tracer(model, keep_samples=keep_samples)
    with_backward = scale is not None and step.kind is StepKind.TRAINING
    with unrounded(model), layout.borrowed(), nullcontext() if recipe else strict_fp32(model):
        state = ModelState(model, weights=bool(disturbance))
        if disturbance:
            disturbed = weights_outside(model, spared)
            disturb((w for w in model.parameters() if w in disturbed), disturbance, seed=0)
        batch, names = step.prepare(), names_of_weights(model)

        def read(weight: Tensor, gradient: Tensor) -> None:
            with without_instruments():
                _read_gradient(names[weight], gradient, tracer, trace)

        try:
            with tracer, torch.set_grad_enabled(with_backward):
                loss = step.forward(batch, layout)
                trace.loss = loss.item()
                if not math.isfinite(trace.loss):
                    # A score has left the tensors behind, and its op with them.
                    trace.spoiled = None if step.kind is StepKind.SCORE else tracer.producer(loss)
                elif with_backward:
                    with (
                        calling("the backward pass"),
                        layout.backward_pass(),
                        scaled_by(trace.scale),
                        gradients_to(read),
                    ):
                        (loss.float() * trace.scale).backward()
            for weight in names:
                if weight.grad is not None:
                    read(weight, weight.grad)
            for name, tensor in (*model.named_parameters(), *model.named_buffers()):
                if tensor.layout == torch.strided and (op := tracer.producer(tensor)):
                    while op.source is None and op.inputs:  # a half copy has been written back
                        op = op.inputs[-1]
                    trace.writers[name] = op
        except UserCodeError as error:
            if is_out_of_memory(error.__cause__):
                raise
            trace.raised = _raised(error.__cause__ or error, model, tracer)
        finally:
            model.zero_grad()
            state.restore()
            step.report(int(with_backward))
    trace.ops = tracer.ops
    return trace


def _read_gradient(name: str, gradient: Tensor, tracer: Tracer, trace: Trace) -> None:
    """A sharded weight gets one from each call of its model."""
    if gradient.is_sparse:
        return
    earlier = trace.gradients[name][0] if name in trace.gradients else 0
    sample = sample_of(gradient, SAMPLE_SIZE).cpu().double()
    trace.gradients[name] = earlier + sample, gradient.numel()
    if not trace.spoiled and not bulk.total_norm([gradient]).isfinite():
        trace.spoiled = tracer.producer(gradient)


def _raised(error: BaseException, model: nn.Module, tracer: Tracer) -> Raised:
    module, frame = module_that_raised(model, error), innermost_frame(error, "user", "library")
    owners = (found.f_locals.get("self") for found, _ in traceback.walk_tb(error.__traceback__))
    node = next((owner for owner in owners if isinstance(owner, BackwardCFunction)), None)
    op = tracer.failed_op or (tracer.backward_of(node) if node else None)
    return Raised(
        error=error.with_traceback(None),
        module=op.module if op and op.in_backward and module is None else module,
        source=source_line(*frame) if frame else op.source if op else None,
        op=op,
        occurrence=sum(earlier.site == op.site for earlier in tracer.ops) if op else 0,
        in_custom_backward=node is not None,
    )
