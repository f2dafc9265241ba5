"""Two real gloo ranks against one process. Each rank runs this file as a script."""

import os
import subprocess
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import autoprec
from autoprec import AutoprecError, Guard, Recipe

MODES = ["fp16-mixed", "bf16-mixed", "fp16-master", "fp16-true", "bf16-true"]
SCENARIOS = [
    *((mode, None) for mode in MODES),
    *((mode, "overflow") for mode in MODES if mode.startswith("fp16")),
    ("fp16-mixed", "nan"),
    ("bf16-true", "nan"),
]
BATCHES = torch.randn(6, 16, 4, generator=torch.Generator().manual_seed(1))
FAULTY_STEP = 2


def recipe(mode):
    scale = {"loss_scale": {"init": 256}} if mode.startswith("fp16") else {}
    return Recipe(precision=mode, keep_fp32=["3"], clip_norm=1.0, warmup_steps=2, **scale)


def network(seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 2))


def loss_of(model, batch):
    return (model(batch).float() - batch[:, :2].float()).square().mean()


def flat(tensors):
    return torch.cat([tensor.detach().float().flatten() for tensor in tensors])


def train(mode, fault, folder, rank=0, ranks=1):
    model = network(seed=rank)  # DDP replaces rank 1's weights with rank 0's
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    guard = Guard(folder=folder) if fault == "nan" else False
    precision = autoprec.apply(recipe(mode), model, optimizer, guard=guard)
    wrapped = DistributedDataParallel(model) if ranks > 1 else model
    updated = []
    for index, batch in enumerate(BATCHES):
        with precision.autocast():
            loss = loss_of(wrapped, precision.cast(batch.chunk(ranks)[rank]))
        if fault and index == FAULTY_STEP and rank == ranks - 1:
            # Adding NaN leaves the gradients finite, so DDP tells the other rank nothing.
            loss = loss * 1e6 if fault == "overflow" else loss + torch.nan
        precision.backward(loss)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", autoprec.GuardWarning)
            updated.append(precision.step())
    return {
        "weights": flat(model.parameters()),
        "stepped": flat(optimizer.param_groups[0]["params"]),
        "updated": updated,
        "scale": precision.loss_scale,
    }


def plain_loops(rank, folder):
    results = {scenario: train(*scenario, folder, rank, 2) for scenario in SCENARIOS}
    wrapped = DistributedDataParallel(network(0))
    try:
        autoprec.apply("bf16-true", wrapped, torch.optim.SGD(wrapped.parameters()))
    except AutoprecError as error:
        results["refusal"] = str(error), wrapped.module[0].weight.dtype
    return results


def lightning_run(rank, folder):
    import lightning

    from autoprec.integrations.lightning import RecipePrecision

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network(seed=rank)

        def training_step(self, batch):
            return loss_of(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    module = Module()
    lightning.Trainer(
        plugins=[RecipePrecision(recipe("fp16-master").replace(keep_fp32=["net.3"]))],
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=1,
        barebones=True,
    ).fit(module, (batch.chunk(2)[rank] for batch in BATCHES))
    return flat(module.parameters())


def transformers_run(rank, folder):
    from transformers import Trainer, TrainingArguments

    from autoprec.integrations.transformers import with_recipe

    class InOrder(Trainer):
        def get_train_dataloader(self):
            return [{"batch": batch.chunk(2)[rank]} for batch in BATCHES]

        def compute_loss(self, model, inputs, **kwargs):
            return loss_of(model, inputs["batch"])

    model = network(seed=rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    args = TrainingArguments(
        folder, use_cpu=True, max_steps=6, lr_scheduler_type="constant", save_strategy="no"
    )
    trainer = InOrder(model, args, train_dataset=BATCHES, optimizers=(optimizer, None))
    with_recipe(trainer, recipe("fp16-master")).train()
    return flat(model.parameters())


def on_two_ranks(job, folder):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(autoprec.__file__).parents[1]),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, job.__name__, str(folder)],
            env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            cwd=folder,
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


def assert_close(weights, alone, mode):
    error = (weights - alone).norm() / (alone - flat(network(0).parameters())).norm()
    assert error < (0.04 if mode.startswith("bf16") else 0.005)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(plain_loops, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(("mode", "fault"), SCENARIOS)
@pytest.mark.slow_after(4)
def test_two_ranks_equal_one_process(ranks, mode, fault, tmp_path):
    alone = train(mode, fault, tmp_path)
    first, second = (results[mode, fault] for results in ranks)
    expected = [not (fault and index == FAULTY_STEP) for index in range(len(BATCHES))]
    assert first["updated"] == second["updated"] == alone["updated"] == expected
    assert first["scale"] == second["scale"] == alone["scale"]
    assert torch.equal(first["weights"], second["weights"])
    assert torch.equal(first["stepped"], second["stepped"])
    assert_close(first["weights"], alone["weights"], mode)


def test_an_existing_wrapper_is_refused(ranks):
    message, dtype = ranks[0]["refusal"]
    assert "already wrapped in DistributedDataParallel" in message
    assert dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "job"), [("lightning", lightning_run), ("transformers", transformers_run)]
)
def test_the_integrations_on_two_ranks(library, job, tmp_path):
    pytest.importorskip(library)
    first, second = on_two_ranks(job, tmp_path)
    assert torch.equal(first, second)
    assert_close(first, train("fp16-master", None, tmp_path)["weights"], "fp16-master")


if __name__ == "__main__":
    this_rank, out = int(os.environ["RANK"]), Path(sys.argv[2])
    distributed.init_process_group(
        "gloo", (out / "rendezvous").as_uri(), timedelta(seconds=120), 2, this_rank
    )
    torch.save(globals()[sys.argv[1]](this_rank, out), out / f"rank{this_rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()
