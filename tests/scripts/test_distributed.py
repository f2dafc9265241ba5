"""torchrun with two Gloo ranks, which meet in files so that no store listens on a port."""

import re
import sys
import textwrap
from pathlib import Path

import pytest

DDP = """
import os, torch.distributed as dist
rank, gpu = int(os.environ["RANK"]), torch.cuda.is_available()
store = f"file://{os.getcwd()}/store"
dist.init_process_group("nccl" if gpu else "gloo", store, rank=rank, world_size=2)
torch.manual_seed(rank)
ddp = nn.parallel.DistributedDataParallel(model, device_ids=[rank] if gpu else None)
for step in range(STEPS):
    x, y = batch()
    optimizer.zero_grad()
    FAULT
    optimizer.step()
print(f"{sum(weight.double().sum() for weight in model.parameters()):.9f} "
      f"{optimizer.state[model[0].weight]['step']:.0f}\\n", end="")
"""


@pytest.fixture
def torchrun(script, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")

    def command(steps, backward):
        script(DDP.replace("STEPS", str(steps)).replace("FAULT", backward))
        return [
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
            *("--rdzv-backend=c10d", "--rdzv-endpoint=meeting", "--local-addr=127.0.0.1"),
            *("--rdzv-conf=store_type=file", "train.py"),
        ]

    return command


def results(done):
    """Some versions of Gloo print too."""
    return re.findall(r"-?\d+\.\d{9} .*", done.stdout)


@pytest.mark.parametrize("mode", ["fp16-mixed", pytest.param("bf16-true", marks=pytest.mark.slow)])
def test_all_ranks_skip_alike(torchrun, run, mode):
    backward = (
        "(F.cross_entropy(ddp(x), y) + (torch.inf if (rank, step) == (1, 2) else 0)).backward()"
    )
    scale = {"loss_scale": {"init": 256}} if mode == "fp16-mixed" else {}
    first, second = results(run({"precision": mode} | scale, torchrun(6, backward)))
    assert first == second
    assert first.endswith(" 5")


@pytest.mark.parametrize(
    ("target", "change", "fused", "updates"),
    [("t4", "* 1e3 * 1e3 / 1e6", False, 12), ("a100", "+ 4096 - 4096", True, 11)],
)
def test_a_late_fault_on_one_rank_is_healed_on_both(
    torchrun, untuned, project, target, change, fused, updates
):
    hook = f"lambda _, __, y: y {change} if rank == 1 and step >= 9 else y"
    command = torchrun(12, "F.cross_entropy(ddp(x), y).backward()")
    code = (project / "train.py").read_text().replace("lr=5e-3", f"lr=5e-3, fused={fused}")
    code = code.replace("ddp = ", f"model[0].register_forward_hook({hook})\nddp = ")
    code = code.replace(':.0f}\\n"', ":.0f} {'forward' in vars(model[0])}\\n\"")
    (project / "train.py").write_text(code)
    done = untuned(target, command)
    first, second = results(done)
    assert first == second
    assert first.endswith(f" {updates} True")
    assert "step 10, rank 1: from here on, '0' stays in fp32" in done.stderr


@pytest.mark.slow
def test_an_overflow_on_the_second_rank_alone_is_repaired(torchrun, tune, project):
    backward = "F.cross_entropy(ddp(x * (1e5 if (rank, step) == (1, 4) else 1)), y).backward()"
    result = tune(torchrun(1000, backward))
    assert (result.findings[0].step, result.recipe.keep_fp32) == (5, ("0",))
    assert result.baseline == "reports/train-t4/baseline.yaml"
    assert {path.name for path in project.iterdir()} == {"train.py", "reports"}


def test_a_rank_that_runs_out_of_batches_is_not_waited_for(torchrun, run, project):
    command = torchrun(
        "3 + 3 * rank", "(F.cross_entropy(ddp(x), y) * (1e9 if step == 4 else 1)).backward()"
    )
    loop, _, end = (project / "train.py").read_text().rpartition("print(f")
    start, _, loop = loop.partition("for step in")
    loop = textwrap.indent(f"for step in{loop}", "    ")
    end = "print(f" + end.replace(' "\n', " {scaler.state_dict()['scale']} \"\n")
    (project / "train.py").write_text(
        f"{start}scaler = torch.amp.GradScaler('cpu')\nwith ddp.join():\n{loop}{end}"
    )
    recipe = {"precision": "fp16-mixed", "loss_scale": {"init": 256}}
    first, second = sorted(line.split() for line in results(run(recipe, command)))
    assert (first[1:], second[1:], first[0]) == (["128.0", "3"], ["128.0", "5"], second[0])


@pytest.mark.slow
def test_a_collective_in_a_forward_pass_is_replayed_from_what_the_others_sent(torchrun, tune):
    backward = """\
def centre(module, inputs, output):
        everyone = [torch.empty(32, 32) for _ in range(2)]
        dist.all_gather(everyone, output.detach().float())
        dist.all_reduce(spread := output.detach().float().std())
        return (output - torch.cat(everyone).mean(0)) / spread
    step or model[0].register_forward_hook(centre)
    F.cross_entropy(ddp(x), y).backward()"""
    command = torchrun(12, backward)
    with Path("train.py").open("a") as script:
        script.write("dist.destroy_process_group()")
    result = tune(command, steps=12)
    assert result.status == "recommended"
    assert 0 < result.evidence.gradient_error < 0.01


@pytest.mark.slow
def test_a_model_that_only_one_rank_trains_waits_for_no_other(torchrun, run):
    backward = """F.cross_entropy(ddp(x), y).backward()
    if rank == 0 and step == 0:
        probe = nn.Linear(16, 4)
        own = torch.optim.SGD(probe.parameters())
    if rank == 0:
        own.zero_grad()
        (F.cross_entropy(probe(x), y) * (1e38 if step == 2 else 1)).backward()
        own.step()"""
    recipe = {"precision": "fp16-mixed", "loss_scale": {"init": 256}}
    first, second = results(run(recipe, torchrun(6, backward)))
    assert first == second
    assert first.endswith(" 5")  # the overflow came within its step, so every rank skips that
