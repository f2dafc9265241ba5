"""`autoprec run` with no baseline: audits, repairs, and what is none of precision's doing."""

import json
import re
import subprocess
import sys

import pytest
import torch
import yaml

import autoprec

LOOP = """
for step in range(STEPS):
    x, y = batch()
    optimizer.zero_grad()
    BODY
    optimizer.step()
torch.save(model.state_dict(), "weights.pt")
"""
SGD = """
model = network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
"""
# From step 20, its result is in raw counts for a moment, or has a large offset.
LATE = """
class Late(nn.Linear):
    def forward(self, x):
        return CHANGE if step >= 20 else super().forward(x)


model = nn.Sequential(Late(16, 16), network())
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
"""
OVERFLOWS = LATE.replace("CHANGE", "super().forward(x) * 1e3 * 1e3 / 1e6")
ROUNDS = LATE.replace("CHANGE", "super().forward(x) + 4096 - 4096")
PLAIN = "F.cross_entropy(model(x), y).backward()"


def loop(steps, body=PLAIN):
    return LOOP.replace("STEPS", str(steps)).replace("BODY", body)


def told(done):
    return re.findall(r"(?m)^autoprec: (?!training in)(.*)", done.stderr)


def distance(first, second):
    return max((first[name] - second[name]).abs().max().item() for name in first)


@pytest.fixture
def weights(project):
    return lambda: torch.load(project / "weights.pt")


def test_a_late_overflow_is_repaired_before_the_script_meets_it(script, untuned, alone, weights):
    body = "loss = F.cross_entropy(model(x), y); assert loss.isfinite(); loss.backward()"
    command = script(loop(30, body), OVERFLOWS)
    repair, summary, _ = told(untuned("t4", command))
    assert repair.startswith("step 21: from here on, '0' stays in fp32. Overflow in 0, train.py:")
    assert re.fullmatch(
        r"30 steps, 0 skipped; 4 audits in [\d.]+% of the time; 1 repair\.", summary
    )
    healed = weights()
    alone(command)
    assert distance(healed, weights()) < 1e-3


def test_an_exception_that_only_fp16_has_is_repaired(script, untuned):
    set_up = LATE.replace("CHANGE", "super().forward(x).masked_fill(x > 9, -1e9)")
    assert "'0' stays in fp32" in told(untuned("t4", script(loop(22), set_up)))[0]


def test_a_silent_fault_is_repaired_and_its_step_is_redone(script, untuned, alone, weights):
    command = script(loop(1), ROUNDS.replace("step >= 20", "True"))
    assert told(untuned("a100", command))[0].startswith("step 1: from here on, '0' stays in fp32")
    healed = weights()
    alone(command)
    assert distance(healed, weights()) < 3e-4


@pytest.mark.parametrize(
    ("body", "change"),
    [
        ("F.cross_entropy(model(x + 4096 * (step >= 70)), y).backward()", "x - 4096"),
        (
            "F.cross_entropy(model(x.repeat(1 + 3 * (step >= 70), 1))[:32], y).backward()",
            "x",
        ),
    ],
    ids=["larger inputs", "longer inputs"],
)
def test_a_sign_brings_an_audit_out_of_turn(script, untuned, body, change):
    set_up = LATE.replace("CHANGE", f"super().forward({change}) + 4096 - 4096")
    [step] = re.findall(
        r"step (\d+): from",
        untuned("a100", script(loop(110, body), set_up.replace("20", "70"))).stderr,
    )
    assert 70 < int(step) <= 100


def test_a_fault_in_no_module_falls_back_to_the_script_as_written(script, untuned, project):
    set_up = """
    class Whole(nn.Linear):
        def forward(self, x):
            scores = super().forward(x)
            dtypes.append(scores.dtype)
            return scores * 1e3 * 1e3 / 1e6 if step >= 5 else scores

    model, dtypes = Whole(16, 4), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    """
    done = untuned("t4", script(loop(8) + "print(dtypes[4], dtypes[-1])", set_up))
    assert told(done)[0].startswith("step 6: from here on, training runs as it is written.")
    assert done.stdout == "torch.float16 torch.float32\n"
    assert not (project / "autoprec-faults").exists()


def test_audits_change_nothing(script, untuned, weights):
    set_up = """
    import random
    import numpy as np

    class Busy(nn.Module):
        def __init__(self):
            super().__init__()
            self.codes, self.log = nn.Parameter(torch.zeros(16)), []
            self.calls, self.draws = torch.zeros(()), np.random.default_rng(0)
            self.counts = np.zeros(1)

        def forward(self, x):
            global passes
            passes += 1
            self.calls += 1
            self.counts += 1
            self.log.append(self.draws.random() + random.random() + np.random.rand())
            self.codes.data.lerp_(x.detach().mean(0), 0.1)
            return x + self.codes

    random.seed(0), np.random.seed(0)
    passes, seen = 0, []
    model = nn.Sequential(Busy(), nn.BatchNorm1d(16), nn.Dropout(0.2), network())
    model[1].register_forward_hook(lambda *call: seen.append(call[2].sum().item()))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    """
    command = script(
        loop(12) + "print(passes, model[0].calls, model[0].counts, model[0].log, seen)", set_up
    )
    audited, with_audits = untuned("t4", command), weights()
    assert "2 audits" in audited.stderr
    assert untuned("t4", command, "--no-guard").stdout == audited.stdout
    assert distance(with_audits, weights()) == 0


def test_gradients_that_underflow_before_the_script_magnifies_them_get_a_higher_scale(
    script, untuned
):
    body = """(1e-13 * F.cross_entropy(model(x), y)).backward()
    for weight in model.parameters():
        weight.grad *= 1e13"""
    done = untuned("t4", script(loop(60, body) + "print(F.cross_entropy(model(x), y).item())"))
    assert "from here on, with scale 2^" in told(done)[0]
    assert float(done.stdout) < 0.8


SCALES = "scales.append(scaler.state_dict()['scale'])"
WITH_SCALES = SGD + "scaler, scales = torch.amp.GradScaler('cpu'), []"


@pytest.mark.parametrize("mend", ["", "[w.grad.nan_to_num_(0, 0, 0) for w in model.parameters()]"])
def test_gradients_that_fail_in_fp32_too_leave_the_scale_as_it_was(script, untuned, mend):
    body = f"""scores = model(x)
    root = (0 * scores.sum()).abs().sqrt() if 60 <= step < 90 else 0
    (F.cross_entropy(scores, y) + root).backward()
    {mend}
    {SCALES}"""
    done = untuned("t4", script(loop(100, body) + "print(scales[59], scales[70])", WITH_SCALES))
    before, during = done.stdout.split()
    assert before == during
    assert "fp32 fails here too, so precision is not the cause" in told(done)[0]
    assert told(done)[-1].startswith(f"100 steps, {3 if mend else 30} skipped")
    assert told(done)[-1].endswith("0 repairs.")


def test_a_scale_that_has_sunk_comes_back(script, untuned):
    body = f"(F.cross_entropy(model(x), y) * (1e3 if 60 <= step < 70 else 1)).backward(); {SCALES}"
    set_up = WITH_SCALES.replace("0.05", "1e-4")
    done = untuned(
        "t4", script(loop(130, body) + "print(scales[59], min(scales), scales[-1])", set_up)
    )
    before, lowest, last = map(float, done.stdout.split())
    assert lowest < before / 16
    assert last == before


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("steps", [130, 100_000], ids=["at its end", "on the way"])
def test_a_run_whose_updates_are_all_skipped_fails(script, untuned, steps):
    body = "F.cross_entropy(model(x * (torch.nan if step >= 10 else 1)), y).backward()"
    done = untuned("a100", script(loop(steps, body), SGD), status=1)
    assert "error: training has stopped learning" in done.stderr
    assert "Bad-data" in done.stderr


def test_a_new_kind_of_call_is_audited_before_it_reaches_the_weights(script, untuned):
    body = f"""if step < 70:
        {PLAIN}
    else:
        F.cross_entropy(model(x), y, label_smoothing=0.1).backward()"""
    set_up = ROUNDS.replace("20", "70") + (
        "dtypes = []\nmodel[1][0].register_forward_hook(lambda *call: dtypes.append(call[2].dtype))"
    )
    done = untuned("a100", script(loop(73, body) + "print(*dtypes[69:])", set_up))
    assert done.stdout.split() == [f"torch.{d}" for d in ("bfloat16", "float32", *["bfloat16"] * 2)]
    assert told(done)[0].startswith("step 72: from here on, '0' stays in fp32")


def test_an_audit_fits_in_the_memory_that_is_free(script, untuned):
    set_up = ROUNDS.replace("step >= 20", "True") + (
        "def no_room(layer, inputs, output):\n"
        "    is_offloaded = torch._C._autograd._top_saved_tensors_default_hooks(False)\n"
        "    if output.dtype == torch.float32 and output.requires_grad and not is_offloaded:\n"
        "        raise torch.OutOfMemoryError('CUDA out of memory')\n"
        "model[1][3].register_forward_hook(no_room)"
    )
    assert "'0' stays in fp32" in told(untuned("a100", script(loop(2), set_up)))[0]


def test_slices_of_a_model_are_not_new_at_each_step(script, untuned):
    body = "F.cross_entropy(model[2:](model[:2](x)), y).backward()"
    assert re.search(r"; \d audits", untuned("a100", script(loop(60, body))).stderr)


def test_a_repair_costs_one_compilation(script, untuned):
    set_up = OVERFLOWS + (
        "graphs = []\n"
        "compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)"
    )
    set_up = set_up.replace("if step >= 20 else super().forward(x)", "").replace(
        "1e3 * 1e3 / 1e6", "1"
    )
    body = "F.cross_entropy(compiled(x * (1e6 if step >= 20 else 1)), y).backward()"
    done = untuned("t4", script(loop(60, body) + "print(len(graphs))", set_up))
    assert "step 21: from here on, '0', '1.0' stay in fp32" in done.stderr
    assert done.stdout == "2\n"


def test_repairs_outlast_the_run_and_one_command_adopts_them(script, tune, run, project):
    late = OVERFLOWS.replace("20", "int(sys.argv[1])")
    command = script(loop(400), late)
    result = tune([*command, "1000"])
    saved = (project / result.baseline).read_text()
    advice = told(run(result, [*command, "5"]))[-1]
    assert (project / result.baseline).read_text() == saved

    again = told(run(result, [*command, "0"]))
    assert again[0].startswith("starting from the repairs in autoprec-faults/train-fp16-mixed.yaml")
    assert again[1].endswith("0 repairs.")

    *_, baseline, _, repairs = advice.split()
    assert autoprec.check(baseline, adopt=repairs, progress=False).status == "passed"
    assert yaml.safe_load((project / baseline).read_text())["recipe"]["keep_fp32"] == ["0"]


@pytest.mark.parametrize(
    ("target", "dtype"), [("p100", "float32"), ("t4", "float16"), ("h100", "bfloat16")]
)
def test_the_card_decides_the_mode(script, untuned, target, dtype):
    set_up = SGD + "model[0].register_forward_hook(lambda *call: print(call[2].dtype))"
    assert untuned(target, script(loop(1), set_up)).stdout.split()[0] == f"torch.{dtype}"


def test_weights_that_the_script_trains_in_half_stay_so(script, untuned, alone, weights):
    set_up = SGD.replace("network()", "network().bfloat16()")
    command = script(loop(3, PLAIN.replace("(x)", "(x.bfloat16())")), set_up)
    assert "trains 16-bit weights" in untuned("a100", command).stderr
    own = weights()
    alone(command)
    assert own["0.weight"].dtype == torch.bfloat16
    assert distance(own, weights()) < 0.01


def test_gradients_from_no_backward_pass_are_left_to_the_script(script, untuned):
    body = """found = torch.autograd.grad(F.cross_entropy(model(x), y), [*model.parameters()])
    for weight, weight.grad in zip(model.parameters(), found): pass"""
    assert "no call of backward() made" in untuned("t4", script(loop(3, body), SGD)).stderr


def near_the_plain_run(untuned, alone, target, command, within=0.02):
    found, true = (float(printed) for printed in (untuned(target, command).stdout, alone(command)))
    return found == pytest.approx(true, rel=within)


SCORE = "print(F.cross_entropy(model(x), y).item())"
CLAMP = "lambda gradient: gradient.clamp(-0.1, 0.1)"
SEE_GRADIENTS = {
    "a weight's hook": (f"[weight.register_hook({CLAMP}) for weight in model.parameters()]", PLAIN),
    "an activation's hook": (
        "",
        f"h = model[:1](x); h.register_hook({CLAMP}); F.cross_entropy(model[1:](h), y).backward()",
    ),
    "a module's hook": (
        f"model[3].register_full_backward_hook(lambda _, into, __: (({CLAMP})(into[0]),))",
        PLAIN,
    ),
    "a hook after accumulation": (
        "def clip(weight): weight.grad.clamp_(-0.1, 0.1)\n"
        "[weight.register_post_accumulate_grad_hook(clip) for weight in model.parameters()]",
        PLAIN,
    ),
    "retain_grad": (
        "",
        "h = model[:1](x); h.retain_grad(); F.cross_entropy(model[1:](h), y).backward(); "
        "F.cross_entropy(model[1:](model[:1](x) + h.grad), y).backward()",
    ),
    "an optimizer in a hook": (
        "def update(weight): own[weight].step(), own[weight].zero_grad()\n"
        "own = {weight: torch.optim.SGD([weight], 0.05) for weight in model.parameters()}\n"
        "[weight.register_post_accumulate_grad_hook(update) for weight in own]",
        PLAIN,
    ),
}


@pytest.mark.slow_after(3)
@pytest.mark.parametrize(("set_up", "body"), SEE_GRADIENTS.values(), ids=SEE_GRADIENTS)
def test_code_in_the_backward_pass_sees_true_gradients(script, untuned, alone, set_up, body):
    command = script(loop(60, body) + SCORE, SGD + set_up)
    assert near_the_plain_run(untuned, alone, "t4", command, within=0.05)


def test_a_loss_that_is_nan_with_finite_gradients_trains_on(script, untuned, alone):
    body = "scores = model(x); (F.cross_entropy(scores, y) + scores[y < 0].mean()).backward()"
    assert near_the_plain_run(untuned, alone, "a100", script(loop(60, body) + SCORE, SGD))


STATEFUL = """
class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head, self.state, self.total = nn.GRU(16, 16), network(), None, 0

    def forward(self, x):
        self.features, state = self.rnn(x[None], self.state)
        self.state, self.total = state.detach(), self.total + state.detach().abs().mean()
        return self.head(self.features[0])


model, hooked, probe = Stateful(), [], torch.randn(16, 2)
model.head[0].register_forward_hook(lambda *call: hooked.append(call[2].detach()))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
"""


def test_half_values_in_attributes_and_hooks_do_no_harm(script, untuned, alone):
    body = """loss = F.cross_entropy(model(x), y) + (model.features @ probe).square().mean()
    (hooked.pop() @ torch.ones(32, 1)).numpy()
    loss.backward()"""
    ending = "with torch.no_grad(): model.eval()(x)\nprint(model.total.item())"
    assert near_the_plain_run(untuned, alone, "a100", script(loop(300, body) + ending, STATEFUL))


RUINED = f"""if step == 150:
        model[3].weight.data.zero_(), model[0].bias.data.fill_(-1e3), model[1].bias.data.fill_(-50)
    {PLAIN}"""


@pytest.mark.parametrize(("flags", "recovers"), [((), False), (("--rewind",), True)])
def test_only_rewinding_undoes_a_spike(script, untuned, flags, recovers):
    done = untuned("a100", script(loop(230, RUINED) + SCORE), *flags)
    assert (float(done.stdout) < 0.8) == recovers
    assert ("go back to step 120" in done.stderr) == recovers


def test_a_change_of_task_is_rewound_only_once(script, untuned):
    body = "(F.cross_entropy(model(x), y) + 5 * (step >= 150)).backward()"
    done = untuned("a100", script(loop(400, body)), "--rewind")
    assert "so the data has changed" in done.stderr
    assert told(done)[-1].endswith("1 rewind.")


def test_enable_takes_over_what_is_there_and_gives_it_back(script, alone):
    set_up = OVERFLOWS + (
        "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)\n"
        "scaler, dtypes = torch.amp.GradScaler('cpu'), []\n"
        "model[1][0].register_forward_hook(lambda *call: dtypes.append(str(call[2].dtype)))"
    )
    cells = """
    import autoprec, json

    def train(steps):
        global step
        for step in steps:
            x, y = batch()
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            scaler.step(optimizer), scaler.update(), scheduler.step()
        return dtypes[-1], scaler.get_scale(), "forward" in vars(model[0])

    stock, found = nn.Module.__call__, [train(range(2))]
    for cell in range(2):
        with autoprec.enable(target="t4"):
            found.append(train(range(15, 25)))
        found.append(train(range(2)))
    finite = all(weight.isfinite().all() for weight in model.parameters())
    print(json.dumps([found, nn.Module.__call__ is stock, finite]))
    """
    without, under = ["torch.float32", 65536.0], ["torch.float16", 1.0]
    found, is_restored, is_finite = json.loads(alone(script(cells, set_up)))
    assert [one[:2] for one in found] == [without, under, without, under, without]
    assert found[1][2]
    assert is_restored
    assert is_finite


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--target", "a100", "--precision", "bf16-true", "--"], "autoprec tune --precision"),
        (["--target", "t4", "--precision", "tf32", "--"], "cannot run tf32"),
        (["--target", "t4", "--rewind", "--no-guard", "--"], "rewinding needs the guard"),
        (["--target", "t4"], "put `--` before the command"),
        ([], "put `--` before the command"),
    ],
)
def test_a_run_that_cannot_be_made_says_why(script, words, cause):
    command = [sys.executable, "-m", "autoprec", "run", *words, "python", script()[1]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert cause in " ".join(done.stderr.split())
