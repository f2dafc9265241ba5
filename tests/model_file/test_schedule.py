import pytest

SCHEDULER = """
    from torch.optim.lr_scheduler import *

    def build_scheduler(optimizer):
        return {}
"""
PEAK = 5e-3
WARM_UPS = {
    "lambda": "LambdaLR(optimizer, lambda step: min(1, step / 2000))",
    "then a decay": "LambdaLR(optimizer, lambda s: min(s / 2000, (2000 / max(s, 1)) ** 0.5))",
    "step 0 apart": "LambdaLR(optimizer, lambda step: min(1, step / 2000) if step else 1)",
    "sequential": "SequentialLR(optimizer, [LinearLR(optimizer, 1e-3, total_iters=2000), "
    "CosineAnnealingLR(optimizer, 50_000)], [2000])",
    "one cycle": "OneCycleLR(optimizer, 5e-3, total_steps=20_010, pct_start=0.1)",
}


def rates(job, steps, group=0):
    _, optimizer, schedule = job.build(0)
    seen = []
    for _ in range(steps):
        seen.append(float(optimizer.param_groups[group]["lr"]))
        schedule.step()
    return seen


@pytest.mark.parametrize("scheduler", WARM_UPS.values(), ids=WARM_UPS)
def test_a_long_warm_up_reaches_its_peak_in_a_third_of_the_trial(job, scheduler):
    made = job(SCHEDULER.format(scheduler))
    seen = rates(made, 60)
    assert seen[2] < PEAK / 5
    assert seen[1:21] == sorted(seen[1:21])
    assert seen[20] == pytest.approx(PEAK)
    assert seen[-1] > 0.98 * PEAK  # what follows the peak keeps its own pace
    assert "warm-up of 2,000 steps is compressed to 20" in made.notes["warm-up"]


def test_a_short_warm_up_is_left_as_it_is(job):
    made = job(SCHEDULER.format("LambdaLR(optimizer, lambda step: min(1, step / 4))"))
    assert rates(made, 6) == pytest.approx([PEAK * f for f in (0, 0.25, 0.5, 0.75, 1, 1)])
    assert not made.notes


def test_a_steady_group_does_not_hide_anothers_warm_up(job):
    made = job(
        SCHEDULER.format("LambdaLR(optimizer, [lambda s: 1, lambda s: min(1, s / 2000)])")
        + """
    def build_optimizer(model):
        head, body = ({"params": model[i].parameters()} for i in (2, 0))
        return torch.optim.Adam([head | {"lr": 0.1}, body], lr=5e-3)
    """
    )
    assert rates(made, 21, group=1)[-1] == pytest.approx(PEAK)


@pytest.mark.parametrize(
    "scheduler",
    [
        "OneCycleLR(optimizer, 5e-3, total_steps=10)",
        "OneCycleLR(optimizer, 5e-3, total_steps=10, anneal_strategy='linear')",
        "LambdaLR(optimizer, lambda step: 1 - step / 9.5)",
        "LambdaLR(optimizer, lambda step: (1 - step / 9.5) ** 0.9)",
        "LambdaLR(optimizer, lambda step: [1, .9, .8, .7, .6, .5, .4, .3, .2, .1][step])",
    ],
    ids=["one cycle", "linear one cycle", "turns negative", "turns complex", "table"],
)
def test_the_last_rate_is_held_past_the_end(job, scheduler):
    made = job(SCHEDULER.format(scheduler))
    seen = rates(made, 30)
    assert 0 < seen[9] < seen[8]
    assert seen[9:] == [seen[9]] * 21
    assert "ends after 10 steps" in made.notes["schedule's end"]


def test_a_plateau_scheduler_is_held_still(trials):
    made = trials(SCHEDULER.format("ReduceLROnPlateau(optimizer, 'max', patience=0)"))
    assert made.run().losses == trials().run().losses
    assert "plateau scheduler is held still" in made.notes


def test_a_peak_rate_that_diverges_is_caught(tune):
    code = """
    def compute_loss(model, batch):
        return F.mse_loss(model(batch[0]), F.one_hot(batch[1], 4).float())

    def build_optimizer(model):
        return torch.optim.SGD(model.parameters(), lr=20)
    """
    # The rates of the warm-up's first steps are harmless.
    assert tune(code.replace("lr=20", "lr=20 * 12 / 2000")).status == "recommended"
    result = tune(code + SCHEDULER.format(WARM_UPS["lambda"]), pin=["lr", "clip", "warmup"])
    assert result.status == "none"
    assert result.findings[0].cause == "divergence"
    assert any("compressed" in note for note in result.notes)
