"""Getting at the model inside its wrappers."""

from torch import nn

from autoprec.core.errors import AutoprecError


def unwrap(model: nn.Module) -> nn.Module:
    """The model without a `torch.compile` wrapper. Parallel wrappers are refused."""
    model = dict(model.named_children()).get("_orig_mod", model)
    for module in model.modules():
        kinds = {kind.__name__ for kind in type(module).__mro__}
        if kinds & {"FullyShardedDataParallel", "FSDPModule"}:
            raise AutoprecError(
                "FSDP is not supported: it shards and casts the weights by its own policy"
            )
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise AutoprecError(
                f"the model is already wrapped in {type(module).__name__}, and casting weights "
                "under that wrapper silently stops gradient averaging; give autoprec the bare "
                "model and wrap it after `autoprec.apply`"
            )
    return model
