"""A script's own metric."""

import textwrap

import pytest

import autoprec
from autoprec.jobs.baseline import load_baseline

SET_UP = """
model = network()
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
held_out = [torch.cat(part) for part in zip(*(batch() for _ in range(20)))]


def train(x, y):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()


@torch.no_grad()
def accuracy():
    return (model(held_out[0]).argmax(1) == held_out[1]).float().mean().item()
"""
LONG_EPOCHS = """
loader = torch.utils.data.DataLoader([batch()] * 5000, batch_size=None)
for epoch in range(50):
    for _ in loader:
        train(*batch())
    print(f"epoch {epoch}: train loss 0.5, val acc {100 * accuracy():.2f}%")
"""


def test_it_is_read_after_an_epoch_cut_short_and_guarded_by_check(script, tune, project):
    result = tune(script(LONG_EPOCHS, SET_UP), maximize="val_acc")
    [metric] = result.evidence.metrics
    assert (metric.name, metric.step) == ("val acc", 30)
    assert 70 < metric.fp32_value == pytest.approx(metric.value, abs=0.5)
    assert all(row.metrics["val acc"] > 70 for row in result.candidates)
    assert load_baseline(project / result.baseline).options.maximize == ("val_acc",)
    assert autoprec.check(strict=True, progress=False).status == "passed"

    script(LONG_EPOCHS, SET_UP.replace("model(held_out[0])", "model(held_out[0] + 3)"))
    [checked] = autoprec.check(progress=False).baselines
    failed = [row.name for row in checked.checks if row.status == "failed"]
    assert failed == ["fp32-metric: val acc"]


def test_an_unknown_name_lists_those_that_were_seen(script, tune):
    with pytest.raises(autoprec.AutoprecError, match=r"no metric 'f1'.*'train loss', 'val acc'"):
        tune(script(LONG_EPOCHS, SET_UP), maximize="f1")


def test_an_evaluation_that_is_out_of_reach_is_said_to_be(script, tune):
    loop = """
    for step in range(100_000):
        train(*batch())
    print("accuracy", accuracy())
    """
    result = tune(script(loop, SET_UP), maximize="accuracy", steps=12)
    assert (result.status, result.evidence.metrics) == ("recommended", ())
    assert "could not reach an evaluation" in result.summary


def test_a_metric_that_the_script_s_own_autocast_ruins_fails(script, tune):
    loop = """
    for step in range(1000):
        train(*batch())
        if step % 10 == 9:
            with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
                scores = model(held_out[0])[:, 0]
            __import__("logging").getLogger("train").error("distinct=%d", len(scores.unique()))
    """
    result = tune(script(loop, SET_UP), "bf16-mixed", maximize="distinct")
    assert result.status == "none"
    assert "take the evaluation out of that autocast" in result.findings[0].remedy


FRAMEWORK_PARTS = """
rows = [{"x": x, "labels": y} for _ in range(300) for x, y in zip(*batch())]


class Net(nn.Sequential):
    def forward(self, x, labels):
        logits = super().forward(x)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}
"""
FRAMEWORKS = {
    "transformers": """
    from transformers import Trainer, TrainingArguments

    Trainer(
        Net(*network()),
        TrainingArguments("out", learning_rate=5e-3, eval_strategy="epoch"),
        train_dataset=rows,
        eval_dataset=rows[:400],
        compute_metrics=lambda p: {"accuracy": (p.predictions.argmax(1) == p.label_ids).mean()},
    ).train()
    """,
    "lightning": """
    import lightning as L
    from torch.utils.data import DataLoader

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(*network())

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def validation_step(self, batch):
            found = self.net(**batch)
            self.log("eval_loss", found["loss"])
            self.log("eval_accuracy", (found["logits"].argmax(1) == batch["labels"]).float().mean())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 5e-3)

    L.Trainer(max_epochs=3).fit(Module(), DataLoader(rows, 16), DataLoader(rows[:400], 100))
    """,
}


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_framework_s_metrics_are_compared_unasked(script, tune, name):
    pytest.importorskip(name)
    result = tune(script(textwrap.dedent(FRAMEWORKS[name]), FRAMEWORK_PARTS))
    found = {metric.name: metric.higher_is_better for metric in result.evidence.metrics}
    assert found == {"eval_loss": False, "eval_accuracy": True}
    assert all(metric.step < 35 for metric in result.evidence.metrics)
