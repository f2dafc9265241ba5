"""What a model arrives with: wrappers, lazy weights, half weights, moving averages."""

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from autoprec.core.errors import AutoprecError
from autoprec.torch_compat.compiler import without_compile_wrapper

HALF = {torch.float16, torch.bfloat16}


def unwrap(model: nn.Module) -> nn.Module:
    """The model without a `torch.compile` wrapper. Parallel wrappers are refused."""
    model = without_compile_wrapper(model)
    for module in model.modules():
        kinds = {kind.__name__ for kind in type(module).__mro__}
        if kinds & {"FullyShardedDataParallel", "FSDPModule"}:
            raise AutoprecError(
                "FSDP is not supported here, since it casts the weights by its own policy; give "
                "the whole script to `autoprec tune` or `autoprec run`, which take FSDP2"
            )
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise AutoprecError(
                f"the model is already wrapped in {type(module).__name__}, and casting weights "
                "under that wrapper silently stops gradient averaging; give autoprec the bare "
                "model and wrap it after `autoprec.apply`"
            )
    return model


def has_lazy_weights(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def describe(model: nn.Module) -> dict[str, str]:
    """Notes on how trials treat a model as `build_model()` returns it."""
    notes = {}
    dtypes = {parameter.dtype for parameter in model.parameters()}
    if half := sorted(str(dtype).removeprefix("torch.") for dtype in dtypes & HALF):
        notes["dtype"] = (
            f"The model loads with {' and '.join(half)} weights; the fp32 reference casts them to "
            "true fp32."
        )
    if torch.float64 in dtypes:
        notes["float64"] = "The model's float64 weights stay float64 in every mode, fp32 included."
    has_statistics = (m for m in model.modules() if getattr(m, "track_running_stats", False))
    if model.training and not all(module.training for module in has_statistics):
        notes["eval mode"] = (
            "The model comes with batch norm in eval mode, and trials call model.train(). To keep "
            "it frozen, override train()."
        )
    return notes


def widen_trained_weights(model: nn.Module) -> None:
    """So that loading a checkpoint rounds neither them nor their optimizer state to half."""
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.dtype in HALF:
            parameter.data = parameter.data.float()


def moving_averages(model: nn.Module) -> set[Tensor]:
    """The weights of each `AveragedModel`, and of each frozen part that has a trained twin."""
    found: list[nn.Module] = [
        module for module in model.modules() if isinstance(module, AveragedModel)
    ]
    for parent in model.modules():
        if not isinstance(parent, nn.Sequential | nn.ModuleList):  # whose layers are alike anyway
            parts = {
                m: [w.shape for w in m.parameters()]
                for m in parent.children()
                if not has_lazy_weights(m)
            }
            trained = [m for m in parts if any(weight.requires_grad for weight in m.parameters())]
            shapes = [parts[module] for module in trained]
            found += [m for m in parts if m not in trained and parts[m] in shapes]
    return {weight for module in found for weight in module.parameters()}
