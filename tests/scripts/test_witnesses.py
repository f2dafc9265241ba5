"""No pass without a witness, and no refusal of a healthy script."""

import pytest

from autoprec.jobs.options import Options
from autoprec.jobs.progress import Progress
from autoprec.jobs.script import Script
from autoprec.process.executor import open_executor, resolve_target
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe
from autoprec.search.tester import RecipeTester


def test_a_second_optimizer_leaves_each_loss_its_curve(script, tune, line_of):
    set_up = """
    model, probe = network(), nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    probe_optimizer = torch.optim.Adam(probe.parameters(), lr=2e-2)
    """
    loop = """
    for step in range(1000):
        x, y = batch()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        probe_optimizer.zero_grad()
        F.cross_entropy(probe(x[:, :4]), y).backward()
        probe_optimizer.step()
    """
    result = tune(script(loop, set_up), "bf16-mixed")
    lines = [curve.line for curve in result.curves.reference.curves]
    assert lines == [line_of("(model(x), y)"), line_of("(probe(")]
    assert result.evidence.gap is not None
    assert "rests on" not in result.summary


def test_a_loss_that_cannot_be_replayed_still_has_its_gradients_tested(script, tune):
    loop = """
    for step in range(1000):
        x, y = batch()
        logits = model(x)
        slopes = logits.detach().softmax(1).numpy() - F.one_hot(y, 4).numpy()
        optimizer.zero_grad()
        logits.backward(torch.from_numpy(slopes).float() / 32)
        optimizer.step()
    """
    result = tune(script(loop))
    assert result.status == "recommended"
    assert 0 < result.evidence.gradient_error < 0.01


def test_a_large_control_error_that_one_module_causes_is_damage(script, tune):
    set_up = """
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 4))
    model[3].bias.data += 100
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    """
    loop = """
    for step in range(1000):
        x, y = batch()
        optimizer.zero_grad()
        F.mse_loss(model(x), 100 + 0.05 * F.one_hot(y, 4)).backward()
        optimizer.step()
    """
    assert tune(script(loop, set_up), "bf16-mixed").recipe.keep_fp32 == ("3",)


def test_a_dummy_pass_before_the_optimizer_leaves_the_controls_disturbed(script):
    set_up = """
    model = network()
    model(torch.zeros(1, 16))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    """
    options, target = resolve_target(Options(target="t4", steps=12))
    source = Script.here(script(set_up=set_up))
    with open_executor(source, options, target, Progress()) as executor:
        tester = RecipeTester(executor, Recipe())
        control = tester._control(tester.fp32_trial(0), Mode.FP16_MIXED, 0)
        reference = tester.reference_run(0)
    assert control.losses != reference.losses
    assert control.losses == pytest.approx(reference.losses, rel=0.01)


def test_two_passes_to_a_step_survive_the_first_skips(script, tune, run):
    loop = """
    for step in range(100):
        x, y = batch()
        (20 * F.cross_entropy(model(x), y)).backward()
        length = nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        offsets = {weight: 0.05 * weight.grad / length for weight in model.parameters()}
        for weight, offset in offsets.items():
            weight.data += offset
        optimizer.zero_grad()
        (loss := 20 * F.cross_entropy(model(x), y)).backward()
        for weight, offset in offsets.items():
            weight.data -= offset
        optimizer.step()
        optimizer.zero_grad()
    print(loss.item() / 20)
    """
    command = script(loop)
    assert tune(command).recipe.keep_fp32 == ()
    assert float(run({"precision": "fp16-mixed"}, command).stdout) < 0.6


def test_a_sigmoid_that_rounds_to_one_is_blamed_and_not_the_layer_before_it(script, tune):
    set_up = """
    class Gate(nn.Linear):
        def forward(self, x):
            return 1000 * torch.sigmoid(super().forward(x) + 6).log()

    model = nn.Sequential(nn.Linear(16, 32), Gate(32, 8), nn.Linear(8, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    """
    [finding, *_] = tune(script(set_up=set_up), "bf16-mixed").findings
    assert (finding.op, finding.module) == ("sigmoid", "1")
