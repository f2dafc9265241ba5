"""FSDP2 on Gloo ranks, which meet in files."""

import json
import os
import re
import subprocess
import sys
import textwrap

import pytest
import torch
import yaml

import autoprec
from autoprec.recipes.recipe import Recipe
from autoprec.reporting.snippets import snippet
from autoprec.tensors.ops import folded

JOIN = """
import json, os, torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
store = dist.FileStore(os.environ.get("STORE", "store"), ranks)
dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(32, 64), nn.Linear(64, 32), nn.LayerNorm(32)

    def forward(self, x):
        return x + self.norm(self.down(self.up(x).relu()))


def report(**facts):
    print(json.dumps({"rank": rank, **facts}) + "\\n", end="", flush=True)


model = nn.Sequential(nn.Linear(16, 32), Block(), Block(), nn.Linear(32, 4))
policy = MixedPrecisionPolicy()
"""
SHARD = """
for part in (model[1], model[2], model):
    fully_shard(part, mp_policy=policy)
optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], 3e-3)
torch.manual_seed(1 + rank)
"""
LOOP = """
for step in range(STEPS):
    x, y = batch()
    CHANGE
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x).float(), y)
    assert loss.isfinite()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if step % 20 == 10:
        with torch.no_grad():
            model(x)
gathered = {}
for name, module in model.named_modules():
    if isinstance(module, nn.Linear):
        module.register_forward_hook(lambda m, *_, n=name: gathered.update({n: m.weight.itemsize}))
model(x)
report(loss=loss.item(), in_fp32=[name for name, size in gathered.items() if size == 4])
"""
LOUD = "model[2].up.weight.data *= 1e3; model[2].down.weight.data *= 1e3"
LATE_ON_ONE_RANK = "x = x * (1e3 if step >= 15 and rank == 1 else 1)"
RENDEZVOUS = ("--rdzv-backend=c10d", "--local-addr=127.0.0.1", "--rdzv-conf=store_type=file")


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")


def launcher(ranks, *flags, meeting="meeting"):
    words = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *flags]
    return [*words, *RENDEZVOUS, f"--rdzv-endpoint={meeting}", "train.py"]


@pytest.fixture
def sharded(script, project):
    def write(before="", change="pass", steps=40, loop=LOOP, ranks=2, shard=SHARD):
        loop = textwrap.dedent(loop).replace("STEPS", str(steps)).replace("CHANGE", change)
        script(loop, set_up=JOIN + textwrap.dedent(before) + shard)
        forget_the_meeting(project)
        return launcher(ranks)

    return write


def forget_the_meeting(project):
    for name in ("store", "meeting"):
        (project / name).unlink(missing_ok=True)


def reports(printed):
    found = map(json.loads, re.findall(r'\{"rank.*\}', printed))
    return sorted(found, key=lambda report: report["rank"])


def test_a_late_overflow_on_one_rank_is_healed_on_both_before_the_script_sees_it(sharded, untuned):
    before = "model[1].up.weight.data *= 100"
    done = untuned("t4", sharded(before, LATE_ON_ONE_RANK))
    first, second = reports(done.stdout)
    assert "step 16, rank 1: from here on" in done.stderr
    assert "rank 0: from here on" not in done.stderr
    assert first["in_fp32"] == second["in_fp32"]
    assert "1.up" in first["in_fp32"]
    assert "2.down" not in first["in_fp32"]


def test_folding_keeps_norms_and_differences():
    true = torch.outer(torch.randn(700), torch.ones(500))  # low rank, as a gradient may be
    own = true.clone()
    own[3, 7] += 50
    assert folded(true).numel() < true.numel() / 20
    assert folded(true).norm().item() == pytest.approx(true.norm().item(), rel=0.03)
    assert (folded(own) - folded(true)).norm().item() == pytest.approx(50, rel=1e-3)


@pytest.mark.slow
def test_a_silent_fault_on_one_rank_is_found_by_an_audit(sharded, untuned):
    before = """
    class Clock(nn.Module):
        def __init__(self):
            super().__init__()
            self.rates, self.mix = nn.Linear(16, 16), nn.Linear(16, 32)

        def forward(self, x):
            return self.mix(self.rates(x).sin())

    model[0] = Clock()
    """
    done = untuned("a100", sharded(before, "x = x + 3000 * (step > 20 and rank == 1)", steps=70))
    assert "rank 1: from here on, '0.rates' stays in fp32" in done.stderr
    assert [report["in_fp32"] for report in reports(done.stdout)] == [["0.rates"]] * 2


@pytest.mark.slow
def test_a_call_that_raises_in_half_on_all_ranks_is_made_again(sharded, untuned):
    before = """
    class Masked(nn.Linear):
        def forward(self, x):
            return super().forward(x).masked_fill(x > 100, -1e9)

    model[2].norm = Masked(32, 32)
    """
    done = untuned("t4", sharded(before))
    assert [report["in_fp32"] for report in reports(done.stdout)] == [["2.norm"]] * 2


@pytest.mark.slow
def test_the_scripts_policy_no_longer_rounds_inputs(sharded, untuned):
    before = """
    policy = MixedPrecisionPolicy(torch.bfloat16)
    seen = []
    model[0].register_forward_pre_hook(lambda _, inputs: seen.append(str(inputs[0].dtype)))
    """
    loop = LOOP + "report(seen=sorted(set(seen)))"
    done = untuned("a100", sharded(before, loop=loop))
    assert "bf16-mixed + gradients reduced in half" in done.stderr
    assert reports(done.stdout)[1]["seen"] == ["torch.float32"]


@pytest.mark.slow
def test_gathered_weights_suit_the_code_that_meets_them_outside_the_root(sharded, untuned):
    shard = """
class Chunked(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = model[:3], model[3]

    def forward(self, x):
        return self.body(x).clone()

    def generate(self, x):
        return self.head(self.body(x).bfloat16())


root, policy = Chunked(), MixedPrecisionPolicy(torch.bfloat16)
for part in (root.body[1], root.body[2], root):
    fully_shard(part, mp_policy=policy)
dist.fsdp.register_fsdp_forward_method(root, "generate")
optimizer = torch.optim.AdamW(root.parameters(), 3e-3)
del model
"""
    loop = """
    for step in range(STEPS):
        x, y = batch()
        optimizer.zero_grad()
        hidden = root(x)
        if rank == 0:
            with torch.no_grad():
                root.head(hidden)
        F.cross_entropy(F.linear(hidden, root.head.weight, root.head.bias), y).backward()
        optimizer.step()
    with torch.no_grad():
        report(loss=F.cross_entropy(root.generate(x).float(), y).item())
    """
    done = untuned("t4", sharded(loop=loop, shard=shard))
    assert re.search(r"\d audits in .* 0 repairs", done.stderr)
    assert max(report["loss"] for report in reports(done.stdout)) < 0.7


@pytest.mark.slow
def test_clipping_and_accumulating_match_one_process(sharded, run, alone, project):
    loop = """
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(1)
    for step in range(5):
        optimizer.zero_grad()
        for part in range(2):
            x, y = (values.chunk(ranks)[rank] for values in batch())
            model.set_requires_gradient_sync(part == 1)
            F.cross_entropy(model(x), y).backward()
        CHANGE
        optimizer.step()
    report(bias=model[3].bias.full_tensor().tolist())
    """
    clip = "nn.utils.clip_grad_norm_(model.parameters(), 0.5)"
    [true] = reports(alone(sharded(change=clip, loop=loop, ranks=1)))
    recipe = {"precision": "fp16-mixed", "clip_norm": 0.5, "loss_scale": {"init": 256}}
    found = reports(run(recipe | {"keep_fp32": ["1.up"]}, sharded(loop=loop)).stdout)
    assert found[0]["bias"] == pytest.approx(true["bias"], abs=2e-4)


@pytest.mark.slow
def test_a_frozen_half_base_and_rewinding_under_hybrid_sharding(sharded, untuned):
    shard = """
for layer in (model[1].up, model[2].down):
    layer.requires_grad_(False).bfloat16()
mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
for part in (model[1], model[2], model):
    fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], 3e-3)
torch.manual_seed(1 + rank)
"""
    spoil = "model[3].weight.data.mul_(-300 if step == 70 else 1)"
    done = untuned("t4", sharded(change=spoil, steps=130, shard=shard, ranks=4), "--rewind")
    assert "0 repairs; 1 rewind" in done.stderr
    assert max(report["loss"] for report in reports(done.stdout)) < 1.2


@pytest.mark.slow
def test_it_is_tuned_checked_and_shown(sharded, tune, command, run, project):
    result = tune(sharded(LOUD, steps=1000), out="out")
    assert result.recipe.keep_fp32 == ("2.down", "2.norm")
    assert result.findings[0].module == "2.down"
    assert command("check", "out").returncode == 0
    assert "fully_shard(module, mp_policy=in_fp32" in command("show", "out").stdout
    found = reports(run(result, sharded(LOUD, ranks=3)).stdout)
    assert [report["in_fp32"] for report in found] == [["2.down"]] * 3


@pytest.mark.slow
def test_all_ranks_time_a_step_together(sharded):
    command = sharded("policy = MixedPrecisionPolicy(torch.bfloat16)", steps=1000)
    result = autoprec.tune(command, precision="bf16-mixed", device="cpu", steps=20, progress=False)
    assert (result.status, result.speed_source) == ("recommended", "measured")
    assert result.evidence.performance.reduced_share > 0.9


@pytest.mark.slow
def test_the_printed_policy_trains_as_run_does(sharded, command, alone, project):
    recipe = {"precision": "bf16-mixed", "keep_fp32": ["2.down"]}
    setting = """
blocks, device, compute_loss = [model[1], model[2]], torch.device("cpu"), F.cross_entropy
make_optimizer = lambda weights: torch.optim.SGD(weights, 0.1)
data = [batch() for _ in range(5)]
"""
    end = "report(bias=model[3].bias.full_tensor().tolist())"
    printed = snippet(Recipe(**recipe), "torch", sharded=True)
    by_hand = reports(alone(sharded(loop=printed + end, shard=setting)))
    plain = snippet(Recipe(), "torch", sharded=True)
    (project / "autoprec-faults").mkdir()
    (project / "autoprec-faults/train-bf16-mixed.yaml").write_text(yaml.safe_dump(recipe))
    words = sharded(loop=plain + end, shard=setting)
    assert reports(command("run", "--precision", "bf16-mixed", "--", *words).stdout) == by_hand


@pytest.mark.slow
def test_a_saved_step_replays_from_all_ranks_files(sharded, untuned, command, project):
    loop = LOOP.replace("assert loss.isfinite()", "")
    untuned("a100", sharded(change="x[0, 0] *= torch.nan if step == 5 and rank else 1", loop=loop))
    replay = ["diagnose", "--target", "a100", "--replay", "autoprec-faults/step-6-rank1.pt", "--"]
    assert "holds nan" in command(*replay, *sharded(ranks=1)).stdout
    (project / "autoprec-faults/step-6-rank0.pt").unlink()
    assert "put every rank's file" in command(*replay, *sharded(ranks=1)).stderr


@pytest.mark.slow
def test_two_machines_with_no_shared_disk_heal_together(sharded, project, monkeypatch):
    sharded("model[1].up.weight.data *= 100", LATE_ON_ONE_RANK)
    monkeypatch.setenv("STORE", str(project / "store"))
    earlier = project / "a" / "autoprec-faults" / "train-fp16-mixed.yaml"
    earlier.parent.mkdir(parents=True)
    earlier.write_text("precision: fp16-mixed\nkeep_fp32: ['2.up']\n")
    words = [sys.executable, "-m", "autoprec", "run", "--target", "t4", "--"]
    words += launcher(1, "--nnodes=2", meeting=project / "meeting")
    machines = []
    for folder in (project / "a", project / "b"):
        folder.mkdir(exist_ok=True)
        (folder / "train.py").write_text((project / "train.py").read_text())
        machines.append(subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE, text=True))
    first, second = reports("".join(machine.communicate(timeout=200)[0] for machine in machines))
    assert first["in_fp32"] == second["in_fp32"]
    assert {"1.up", "2.up"} <= set(first["in_fp32"])
    assert "2.down" not in first["in_fp32"]
    saved = [yaml.safe_load(file.read_text()) for file in project.glob("?/autoprec-faults/*.yaml")]
    assert saved[0]["keep_fp32"] == saved[1]["keep_fp32"]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("options", "precision", "complaint"),
    [
        (", offload_policy=dist.fsdp.CPUOffloadPolicy()", "bf16-mixed", "offloading to the host"),
        ("", "fp16-master", "fp16-master does not go with FSDP"),
    ],
)
def test_what_is_not_supported_is_refused_before_training(
    sharded, run, monkeypatch, options, precision, complaint
):
    sharded(shard=SHARD.replace("mp_policy=policy", f"mp_policy=policy{options}"))
    alone = os.environ | {"RANK": "0", "WORLD_SIZE": "1"}
    done = run({"precision": precision}, [sys.executable, "train.py"], status=2, env=alone)
    assert complaint in done.stderr
    assert not reports(done.stdout)


LLAMA = """
import json, os, torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from transformers import LlamaConfig, LlamaForCausalLM

store = dist.FileStore("store", 2)
dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
plugin = FullyShardedDataParallelPlugin(
    fsdp_version=2, auto_wrap_policy="transformer_based_wrap", activation_checkpointing=True
)
accelerator = Accelerator(mixed_precision="bf16", fsdp_plugin=plugin)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=2, use_cache=False, **sizes))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 3e-3))
first = 15 if "--resume" in sys.argv else 0
if first:
    accelerator.load_state("saved")
for step in range(first, 30):
    if step == 15 and not first:
        accelerator.save_state("saved")
    tokens = (torch.randint(32, (8, 1)) + torch.arange(12)) % 32
    loss = model(input_ids=tokens, labels=tokens).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
kind = type(next(model.parameters())).__name__
print(json.dumps({"rank": dist.get_rank(), "loss": loss.item(), "kind": kind}) + "\\n", end="")
"""


@pytest.mark.slow
def test_a_llama_under_accelerate_is_tuned_checked_run_and_resumed(
    script, tune, command, run, project
):
    script(LLAMA, set_up="")
    result = tune(launcher(2), "bf16-mixed", steps=20, out="out")
    assert result.status == "recommended"
    assert command("check", "out").returncode == 0
    whole = reports(run(result, launcher(2)).stdout)
    forget_the_meeting(project)
    resumed = run(result, [*launcher(2), "--resume"])
    assert "training in bf16-mixed" in resumed.stderr
    assert reports(resumed.stdout) == whole
    assert whole[0]["kind"] == "DTensor"
    assert list(project.glob("saved/*/*.distcp"))
