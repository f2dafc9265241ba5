"""`autoprec run`: the user's real training."""

import json
import signal
import subprocess
import sys

import pytest
import torch

import autoprec

# The same loop is the truth in fp32 and the test under a recipe.
CLIPPED = """
scaler, dtypes, norms = torch.amp.GradScaler("cpu"), set(), []
for name in ("0", "3"):
    model.get_submodule(name).register_forward_hook(
        lambda _, inputs, output, name=name: dtypes.add(f"{name} {output.dtype}")
    )
for step in range(10):
    optimizer.zero_grad()
    for _ in range(2):
        x, y = batch()
        scaler.scale(F.cross_entropy(model(x.requires_grad_()), y)).backward()
    scaler.unscale_(optimizer)
    norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
    scaler.step(optimizer)
    scaler.update()
for layer in model:
    layer._forward_hooks.clear()
torch.save({"model": model, "scaler": scaler.state_dict()}, "ckpt.pt")
import json
slope = x.grad.norm().item() / scaler.get_scale()
print(json.dumps({"dtypes": sorted(dtypes), "norms": norms, "input": slope}))
"""


@pytest.mark.parametrize("mode", ["fp16-mixed", "fp16-master"])
def test_the_script_sees_true_gradients_and_saves_a_plain_model(script, run, project, mode):
    command = script(CLIPPED)
    recipe = {"precision": mode, "keep_fp32": ["0"], "loss_scale": {"init": 1024}}
    found = json.loads(run(recipe, command).stdout)
    assert b"autoprec" not in (project / "ckpt.pt").read_bytes()
    saved = torch.load("ckpt.pt", weights_only=False)
    assert saved["scaler"]["scale"] == 1024
    assert "forward" not in vars(saved["model"][0])
    assert {weight.dtype for weight in saved["model"].parameters()} == {torch.float32}

    true = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert found["dtypes"] == ["0 torch.float32", "3 torch.float16"]
    assert found["norms"] == pytest.approx(true["norms"], rel=0.02)
    assert found["input"] == pytest.approx(true["input"], rel=0.02)


def test_an_overflow_is_skipped_even_if_the_script_clips_it_away(script, run):
    loop = """
    import signal
    moved = []
    for step in range(3):
        before = model[3].weight.clone()
        x, y = batch()
        optimizer.zero_grad()
        (F.cross_entropy(model(x), y) * (1e4 if step == 1 else 1)).backward()
        for weight in model.parameters():
            weight.grad.nan_to_num_().clamp_(-1, 1)
        optimizer.step()
        moved.append(not torch.equal(before, model[3].weight))
    print(input(), moved, sys.argv[1:], flush=True)
    signal.raise_signal(signal.SIGTERM)
    """
    recipe = {"precision": "fp16-mixed", "loss_scale": {"init": 1024}}
    command = [*script(loop), "--json", "a b"]
    done = run(recipe, command, "--no-guard", input="typed\n", status=-signal.SIGTERM)
    assert done.stdout == "typed [True, False, True] ['--json', 'a b']\n"


def test_the_guard_saves_a_faulty_step_that_diagnose_explains(script, run, line_of):
    loop = """
    for step in range(6):
        x, y = batch()
        optimizer.zero_grad()
        F.cross_entropy(model(x * (1e5 if step == 3 else 1)), y).backward()
        optimizer.step()
    sys.exit(0 if all(weight.isfinite().all() for weight in model.parameters()) else 9)
    """
    command = script(loop)
    # With half weights, the repair comes only after the step.
    done = run({"precision": "fp16-true", "loss_scale": {"init": 1024}, "eps": 1e-3}, command)
    assert "autoprec diagnose --replay autoprec-faults/step-4.pt -- " in done.stderr
    found = autoprec.diagnose(command, replay="autoprec-faults/step-4.pt", target="t4")
    [finding] = found.findings
    assert (finding.cause, finding.module, finding.source) == ("overflow", "0", line_of("1e5"))


def test_a_run_resumes(script, run):
    loop = """
    for part, state in zip((model, optimizer), torch.load("ckpt.pt") if sys.argv[1:] else ()):
        part.load_state_dict(state)
    for step in range(20):
        x, y = batch()
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        optimizer.step()
        step or print(loss.item())
    torch.save((model.state_dict(), optimizer.state_dict()), "ckpt.pt")
    """
    recipe, command = {"precision": "bf16-mixed", "keep_fp32": ["3"]}, script(loop)
    first = float(run(recipe, command).stdout)
    assert float(run(recipe, [*command, "resume"]).stdout) < first / 2


def test_a_recipe_for_other_modules_is_refused(script, run):
    done = run({"precision": "bf16-mixed", "keep_fp32": ["head"]}, script(), status=2)
    assert "keeps 'head' in fp32, but this script has no such module" in done.stderr


def test_so_is_one_that_spares_other_modules_from_fp8(script, run):
    pytest.importorskip("torchao")
    done = run({"precision": "fp8-mixed", "fp8": {"skip": ["head"]}}, script(), status=2)
    assert "keeps 'head' in bf16, but this script has no such module" in done.stderr


@pytest.mark.parametrize("compiled", ["model", "loss_of"])
def test_compiled_code_is_compiled_once_and_under_the_recipe(script, run, compiled):
    loop = f"""
    dtypes = []

    def backend(graph, inputs):
        linear = (n for n in graph.graph.nodes if "linear" in str(n.target))
        dtypes.extend(str(node.meta["example_value"].dtype) for node in linear)
        return graph

    def loss_of(x, y):
        return F.cross_entropy(model(x), y)

    {compiled} = torch.compile({compiled}, backend=backend, fullgraph=True)
    for step in range(5):
        optimizer.zero_grad()
        loss_of(*batch()).backward()
        optimizer.step()
    print(*dtypes)
    """
    done = run({"precision": "bf16-mixed", "keep_fp32": ["0"]}, script(loop))
    assert done.stdout.split() == ["torch.float32", "torch.bfloat16"]


def test_a_baseline_with_no_command_needs_one(command, cases):
    baseline = cases.parents[1] / "tests" / "formats" / "2" / "emulated.yaml"
    done = command("run", baseline)
    assert (done.returncode, "was not tuned from a script" in done.stderr) == (2, True)
    assert command("run", baseline, "--", sys.executable, "-c", "exit(7)").returncode == 7


@pytest.mark.parametrize("keeps_them", [True, False])
def test_later_models_get_the_recipe_too(script, run, keeps_them):
    loop = f"""
    def fit(model):
        with torch.no_grad():
            len(model[-1].bias) % 2 and model(batch()[0])  # some are evaluated first
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(3):
            x, y = batch()
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(1e5 * x), y)).backward()
            optimizer.step()
        print(loss.isfinite().item())
        return model if {keeps_them} else None

    folds = [fit(network(outputs=4 + fold)) for fold in range(4)]
    fit(last := network())
    fit(nn.Sequential(last, nn.Linear(4, 4)))
    assert all(model(1e5 * batch()[0]).isfinite().all() for model in folds if model)
    """
    recipe = {"precision": "fp16-mixed", "keep_fp32": ["0"], "loss_scale": {"init": 8}}
    assert run(recipe, script(loop, "")).stdout.split() == ["True"] * 6


def test_a_late_turn_to_lbfgs_goes_on_in_fp32(script, run):
    loop = """
    x, y = batch()

    def closure():
        model.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        return loss

    optimizer.step(closure)
    torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe").step(closure)
    print(closure().item(), model[0].weight.dtype)
    """
    done = run({"precision": "bf16-true"}, script(loop))
    loss, dtype = done.stdout.split()
    assert (float(loss) < 0.01, dtype) == (True, "torch.float32")
    assert "LBFGS needs a closure, so from here on the script runs as written" in done.stderr


def test_a_model_keeps_its_name_when_another_turns_up(script, run):
    loop = """
    for step in range(4):
        x, y = batch()
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(1e5 * x), y)).backward()
        optimizer.step()
        with torch.no_grad():
            nn.Linear(16, 2)(x)  # such as a metric's network, built when it is first needed
        print(loss.isfinite().item())
    """
    recipe = {"precision": "fp16-mixed", "keep_fp32": ["0"], "loss_scale": {"init": 8}}
    assert run(recipe, script(loop)).stdout.split() == ["True"] * 4


def test_a_script_runs_under_the_switches_and_can_still_save(script, run):
    set_up = """
    from safetensors.torch import save_file

    model = nn.Sequential(nn.Unflatten(1, (4, 2, 2)), nn.Conv2d(4, 4, 2), nn.Flatten())
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: print(optimizer.param_groups[0]["fused"]))
    """
    loop = """
    x, y = batch()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    print(model[1].weight.stride(1))
    save_file(model.state_dict(), "model.safetensors")
    """
    done = run({"channels_last": True, "fused_optimizer": True}, script(loop, set_up))
    assert done.stdout.split() == ["True", "1"]


@pytest.mark.slow
def test_a_script_that_compiles_is_tuned_and_run_compiled(script, tune, run):
    loop = """
    import pickle
    compiled = torch.compile(model) if "own" in sys.argv else model
    for step in range(40):
        x, y = batch()
        optimizer.zero_grad()
        F.cross_entropy(compiled(x), y).backward()
        optimizer.step()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    print(graphs, b"autoprec" in pickle.dumps(model))
    """
    result = tune([*script(loop), "own"], "bf16-mixed")
    assert result.recipe.compile
    assert result.curves.candidate.compilation.seconds > 0
    for words in (["own"], []):
        assert run(result.recipe.to_dict(), [*script(loop), *words]).stdout.split() == [
            "1",
            "False",
        ]
