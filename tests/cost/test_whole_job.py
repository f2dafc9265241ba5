"""`estimate` for a job on many GPUs, from one process."""

import sys

import pytest

import autoprec
from autoprec.cost.communication import exposed_seconds
from autoprec.cost.op_counts import Collective
from autoprec.hardware.catalogue import all_gpus, find_gpu, find_link
from autoprec.reporting.estimates import estimate_text

SCRIPT = """\
import sys, torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

kind, (width, depth, batch, length) = sys.argv[1], map(int, sys.argv[2:])
blocks = [nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
          for _ in range(depth)]
model = nn.Sequential(nn.Embedding(64, width), *blocks)
if kind != "alone":
    dist.init_process_group("nccl")
    dist.all_gather_object(ranks := [None] * dist.get_world_size(), 0)
    assert None not in ranks
if kind == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
if kind in ("fsdp", "hsdp"):
    shape = (2, dist.get_world_size() // 2) if kind == "hsdp" else (dist.get_world_size(),)
    mesh = dist.init_device_mesh("cuda", shape)
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model.set_requires_gradient_sync(True)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
while True:
    model(torch.randint(64, (batch, length))).mean().backward()
    if kind == "hsdp":
        nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def estimate(project, python):
    def estimate(kind, sizes, machines=2, target="a100", **options):
        (project / "train.py").write_text(SCRIPT)
        torchrun = ["-m", "torch.distributed.run", f"--nnodes={machines}", "--nproc-per-node=8"]
        launcher = [python] if kind == "alone" else [sys.executable, *torchrun]
        command = [*launcher, "train.py", kind, *map(str, sizes)]
        options = {"precision": "bf16-mixed", "progress": False} | options
        return autoprec.estimate(command, target=target, **options)

    return estimate


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("kind", "bytes_a_weight"), [("fsdp", 1), ("ddp", 20), ("hsdp", 2)])
def test_memory_is_one_gpus_and_the_cost_is_the_jobs(estimate, kind, bytes_a_weight):
    result = estimate(kind, (1024, 48, 2, 8), total_steps=3600, price=2)
    [found] = result.estimates
    in_flight = 0 if kind == "ddp" else 4 * 2 * result.parameters / 48
    assert found.memory_bytes == pytest.approx(bytes_a_weight * result.parameters + in_flight, 0.15)
    assert (result.gpus, result.parallelism) == (16, "DDP" if kind == "ddp" else "FSDP")
    assert found.tokens_per_s == pytest.approx(16 * 1000 / found.step_ms)
    assert found.dollars == pytest.approx(found.step_ms / 1000 * 16 * 2)
    assert ("mixed*" in estimate_text(result)) == (kind != "ddp")


@pytest.mark.parametrize(
    ("sizes", "target", "change"),
    [
        ((1024, 8, 64, 2048), "t4", "use batches of 32, and accumulate 2 times as many"),
        ((1024, 32, 1, 32768), "t4", "checkpoint the activations of each block"),
        ((4096, 10, 1, 8), "l4", "use bf16-true, if `autoprec tune` passes it"),
        ((4096, 40, 1, 8), "l4", "shard it over 8 GPUs with FSDP"),
    ],
)
def test_a_job_that_does_not_fit_is_told_the_least_change(estimate, sizes, target, change):
    result = estimate("alone", sizes, target=target)
    assert result.estimates[0].to_fit == change
    assert change in " ".join(estimate_text(result).split())


def test_a_price_needs_a_length(estimate):
    with pytest.raises(autoprec.AutoprecError, match="--total-steps"):
        estimate("alone", (8, 1, 1, 1), price=2)


def test_a_slow_link_is_not_hidden_behind_a_short_step():
    def seconds(card, ranks):
        return exposed_seconds([Collective(10**10, 10, ranks, 8)], find_gpu(card), busy=0.0)

    assert seconds("a100", 8) == pytest.approx(10 * 7 / 8 / 240, rel=0.01)
    assert seconds("h100sxm", 8) < seconds("a100", 8) < seconds("a100", 64) < seconds("t4", 8)


def test_every_card_has_its_links():
    assert all(find_link(gpu.link).gb_s > 0 < find_link(gpu.network).gb_s for gpu in all_gpus())
