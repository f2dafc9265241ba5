"""Distributed training that was written for GPUs runs on the CPU, through Gloo."""

from typing import Any

import torch

from autoprec.torch_compat.patching import Arguments, Function, Patches


def use_gloo(patches: Patches) -> None:
    if not torch.distributed.is_available():
        return
    patches.wrap("torch.distributed:init_process_group", _with_gloo)
    patches.before("torch.distributed.device_mesh:DeviceMesh.__init__", _on_the_cpu)
    patches.wrap("torch.distributed:barrier", _without_devices)
    patches.wrap("torch.nn.parallel:DistributedDataParallel.__init__", _on_no_device)
    # It refuses CPU tensors, so each rank keeps to its own batch's statistics.
    patches.set("torch.nn:SyncBatchNorm.forward", torch.nn.modules.batchnorm._BatchNorm.forward)
    patches.set(
        "torch.nn.parallel:DistributedDataParallel._passing_sync_batchnorm_handle", lambda *_: None
    )


def _on_the_cpu(arguments: Arguments) -> None:
    arguments["device_type"] = "cpu"


def _with_gloo(original: Function) -> Function:
    def init_process_group(backend: Any = None, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("device_id", None)
        return original("gloo", *args, **kwargs)

    return init_process_group


def _without_devices(original: Function) -> Function:
    return lambda *args, device_ids=None, **kwargs: original(*args, **kwargs)


def _on_no_device(original: Function) -> Function:
    def init(self: Any, module: Any, device_ids: Any = None, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("output_device", None)
        original(self, module, None, None, *args[1:], **kwargs)

    return init
