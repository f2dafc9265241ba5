"""One process that takes itself for the first rank of a whole job, whose others do not exist."""

import os
import sys
from importlib import import_module
from typing import Any, NoReturn

from torch import Tensor, distributed

from autoprec.torch_compat.patching import Arguments, Patches

_IS_FAKE = "AUTOPREC_FAKE_WORLD"


def launch_one_rank(patches: Patches) -> None:
    """torchrun becomes its first worker, however many machines it was told of."""
    patches.set("torch.distributed.launcher.api:launch_agent", _become_first_rank)


def is_fake_world() -> bool:
    return _IS_FAKE in os.environ


def join_fake_world(patches: Patches) -> None:
    def with_default_backend(arguments: Arguments) -> None:
        arguments["backend"] = None

    for module in ("torch.distributed", "torch.distributed.device_mesh"):
        patches.set(f"{module}:init_process_group", _init_process_group)
    # Its reducer needs results that the fake collectives do not give.
    patches.set("torch.nn.parallel:DistributedDataParallel.forward", _without_reducing)
    patches.before("torch.distributed:new_group", with_default_backend)


def let_tensors_pass_for_shards(patches: Patches) -> None:
    """Scripts call these on what would be a DTensor, such as the norm that clipping returns."""
    for name in ("full_tensor", "to_local"):
        patches.set_attribute(Tensor, name, lambda tensor, **options: tensor)


def _become_first_rank(config: Any, program: Any, arguments: list[Any], **_: Any) -> NoReturn:
    os.environ |= {
        _IS_FAKE: "1",
        "WORLD_SIZE": str(config.max_nodes * config.nproc_per_node),
        "LOCAL_WORLD_SIZE": str(config.nproc_per_node),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
        "TORCHELASTIC_RUN_ID": config.run_id,
        **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK"), "0"),
    }
    words = [str(word).replace("${local_rank}", "0") for word in arguments]
    if callable(program):  # --run-path
        program = sys.executable
    os.execvp(program, [program, *words])


def _without_reducing(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper.module(*args, **kwargs)


def _init_process_group(*args: Any, **kwargs: Any) -> None:
    store = import_module("torch.testing._internal.distributed.fake_pg").FakeStore()
    size = int(os.environ["WORLD_SIZE"])
    distributed.distributed_c10d.init_process_group("fake", store=store, rank=0, world_size=size)
