"""`apply` and the plugins repair a run as `autoprec run` does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, overrides

import autoprec
from autoprec.healing.fewest_modules import fewest_modules

pytestmark = pytest.mark.filterwarnings("ignore::autoprec.GuardWarning")

FAULTS = {"fp16": lambda y: y * 1e3 * 1e3 / 1e6, "bf16": lambda y: y + 4096 - 4096}
INPUTS = torch.randn(14, 32, 8, generator=torch.Generator().manual_seed(0))
BATCHES = [(x, (x[:, 0] > 0).long(), torch.tensor(step)) for step, x in enumerate(INPUTS, 1)]


class Late(nn.Linear):
    def __init__(self, half):
        super().__init__(8, 8)
        self.fault = FAULTS[half]

    def forward(self, x, step):
        y = super().forward(x)
        return self.fault(y) if step.max() >= 10 else y


class Network(nn.Module):
    def __init__(self, half):
        super().__init__()
        torch.manual_seed(0)
        self.late, self.head = Late(half), nn.Sequential(nn.Tanh(), nn.Linear(8, 2))

    def forward(self, x, labels, step):
        return {"loss": F.cross_entropy(self.head(self.late(x, step)).float(), labels)}


def train(model, recipe, **options):
    precision = autoprec.apply(recipe, model, torch.optim.SGD(model.parameters(), 0.1), **options)
    updates = []
    for batch in BATCHES:
        with precision.autocast():
            loss = model(*precision.cast(batch))["loss"]
        precision.backward(2 * loss)
        updates.append(precision.step())
    return precision, updates


@pytest.mark.parametrize("recipe", ["fp16-mixed", "fp16-master", "bf16-mixed", "bf16-true"])
def test_a_late_fault_is_repaired_by_default(project, capsys, recipe):
    stock_call, model = nn.Module.__call__, Network(recipe[:4])
    scale = {"loss_scale": {"init": 256}} if "fp16" in recipe else {}
    precision, updates = train(model, {"precision": recipe} | scale)
    assert precision.recipe.keep_fp32 == ("late",)
    assert "from here on, 'late' stays in fp32" in capsys.readouterr().err
    assert updates == [
        step != 10 or recipe == "bf16-mixed" or recipe.startswith("fp16") for step in range(1, 15)
    ]
    assert nn.Module.__call__ is stock_call
    assert not overrides.has_torch_function((INPUTS,))


def test_a_healed_run_ends_where_fp32_does(project):
    models = [Network("bf16") for _ in range(3)]
    for model, recipe, guard in zip(
        models, ("fp32", "bf16", "bf16"), (False, True, False), strict=True
    ):
        train(model, recipe, guard=guard)
    true, healed, plain = (model.head[1].weight for model in models)
    assert (healed - true).abs().max() < 0.005 < 0.05 < (plain - true).abs().max()


@pytest.mark.parametrize(
    ("mode", "factor", "offset"),
    [("fp16-master", 4e4, 0), ("fp16-true", 4e4, 0), ("bf16-true", 1, 4096)],
)
def test_a_batch_that_the_cast_spoils_is_not_called_bad_data(project, capsys, mode, factor, offset):
    def final_loss(recipe):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 2))
        precision = autoprec.apply(recipe, model, torch.optim.SGD(model.parameters(), 0.5))
        for x, labels, _ in 3 * BATCHES:
            with precision.autocast():
                batch = precision.cast(x.T * factor + offset)
                loss = F.cross_entropy(model(batch.T), labels)
            precision.backward(loss)
            precision.step()
        return loss.item()

    assert final_loss(mode) == pytest.approx(final_loss("fp32"), rel=0.05)
    assert "step 1: from here on, training runs as it is written" in capsys.readouterr().err


def test_a_relu_that_rounding_flips_by_chance_is_no_fault(project):
    model = nn.Sequential(nn.Linear(2, 1, bias=False), nn.ReLU())
    model[0].weight.data[0] = torch.tensor([1.0001, -1.0])
    precision = autoprec.apply(
        "bf16", nn.Sequential(model, nn.Linear(1, 1)), torch.optim.SGD(model.parameters(), 0.0)
    )
    for _ in range(12):
        with precision.autocast():
            loss = precision.model(torch.ones(1, 2)).float().sum()
        precision.backward(loss)
        precision.step()
    assert precision.healer.summary().endswith("; 0 repairs.")


def test_a_resumed_loop_starts_from_the_repairs(project):
    model = Network("bf16")
    fresh = copy.deepcopy(model)
    resumed = autoprec.apply("bf16", fresh, torch.optim.SGD(fresh.parameters(), 0.1))
    resumed.load_state_dict(train(model, "bf16")[0].state_dict())
    with resumed.autocast():
        assert fresh.late(INPUTS[0], torch.tensor(1)).dtype == torch.float32


def test_a_block_with_no_backward_leaves_torch_as_it_was_but_for_one_idle_mode(project):
    stock_call = nn.Module.__call__
    for _ in range(3):
        model = Network("bf16")
        with autoprec.apply("bf16", model, torch.optim.SGD(model.parameters(), 0.1)).autocast():
            model(*BATCHES[0])
    assert nn.Module.__call__ is stock_call
    assert torch._C._len_torch_function_stack() == 1


@pytest.mark.parametrize(
    ("mode", "offset", "repair"),
    [
        ("bf16", 0, "step 10: from here on, 'net.late' stays in fp32"),
        ("fp16-master", 1e5, "step 1: from here on, training runs as it is written"),
    ],
)
def test_the_lightning_plugin_repairs(project, capsys, mode, offset, repair):
    lightning = pytest.importorskip("lightning")
    from autoprec.integrations.lightning import RecipePrecision

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Network("bf16")

        def on_after_batch_transfer(self, batch, _):
            return batch[0] + offset, *batch[1:]

        def training_step(self, batch):
            return self.net(*batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, plugins=[RecipePrecision(mode)], **quiet
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(BATCHES, batch_size=None))
    assert repair in capsys.readouterr().err


def test_the_trainer_plugin_repairs(project, capsys):
    transformers = pytest.importorskip("transformers")
    from autoprec.integrations.transformers import with_recipe

    rows = [{"x": x, "labels": y, "step": 10} for x, y in zip(*BATCHES[0][:2], strict=True)]
    arguments = transformers.TrainingArguments("out", use_cpu=True, max_steps=2, save_strategy="no")
    with_recipe(
        transformers.Trainer(Network("bf16"), arguments, train_dataset=rows), "bf16"
    ).train()
    assert "from here on, 'late' stays in fp32" in capsys.readouterr().err


@pytest.mark.parametrize("needed", [{"2.1"}, {"0.0", "3.1"}, {"1"}, {""}])
def test_the_fewest_modules_are_found_by_trying(needed):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1, 1), nn.Tanh()) for _ in range(4)))

    def mends(kept):
        return all(name in kept or name.rpartition(".")[0] in kept for name in needed)

    assert fewest_modules(model, mends) == (None if "" in needed else needed)
