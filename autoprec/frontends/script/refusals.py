"""Ways of running a model that no recipe can follow."""

import torch
from torch import nn

from autoprec.core.errors import AutoprecError
from autoprec.core.user_code import calling_line

DATA_PARALLEL = (
    "DataParallel's replicas do not keep a recipe; launch with torchrun, or set "
    "CUDA_VISIBLE_DEVICES to one GPU"
)
STEP_IN_BACKWARD = "an optimizer steps during the backward pass"


def sharding_refused(library: str) -> AutoprecError:
    return AutoprecError(
        f"{library} is not supported: it shards and casts the weights by its own policy. "
        "One device, DDP and FSDP2 (`fully_shard`) are"
    )


def not_with_fsdp(feature: str) -> AutoprecError:
    return AutoprecError(f"FSDP2 is supported, but not with {feature}")


def require_one_piece(model: nn.Module) -> None:
    for module in model.modules():
        places = {str(place) for place in vars(module).get("hf_device_map", {}).values()}
        if len(places) > 1 or "disk" in places:
            raise AutoprecError(
                f"device_map has spread {type(module).__name__} over {', '.join(sorted(places))}, "
                'and a step is tested and timed on one device; use device_map={"": 0}, or DDP'
            )


def require_no_capture() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise AutoprecError(
            f"{calling_line()}: this training call is being captured in a CUDA graph, whose "
            "replays could be neither scaled nor skipped. Turn the capture off, or use "
            'torch.compile(mode="reduce-overhead")'
        )
