import textwrap

import pytest
import torch

from autoprec.core.errors import AutoprecError

lightning = pytest.importorskip("lightning")

MODULE = """
import lightning as L
from torch.optim.lr_scheduler import *
from torch.utils.data import DataLoader

del compute_loss, build_optimizer
network = build_model


class Base(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def accuracy(self, batch):
        return (self.net(batch[0]).argmax(-1) == batch[1]).float().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def adam(self):
        return torch.optim.Adam(self.parameters(), lr=5e-3)

    def configure_optimizers(self):
        return self.adam()


def loader(count, seed):
    return DataLoader(batches(count, seed), batch_size=None)


def build_model():
    return Module()


class Module(Base):
"""


def module(body="pass", after=""):
    return MODULE + textwrap.indent(textwrap.dedent(body), "    ") + "\n" + textwrap.dedent(after)


def configuring(returned):
    return f"""
        def configure_optimizers(self):
            optimizer = self.adam()
            decay = lambda gamma=0.8: ExponentialLR(optimizer, gamma)
            return {returned}
    """


LIKE_THE_TRAINER = {
    "optimizer": configuring("optimizer"),
    "list": configuring("[optimizer]"),
    "two lists": configuring("[optimizer], [decay()]"),
    "no schedulers": configuring("[optimizer], []"),
    "two schedulers": configuring(
        "[optimizer], [decay(0.5), {'scheduler': decay(), 'interval': 'step', 'frequency': 3}]"
    ),
    "dict": configuring("{'optimizer': optimizer, 'lr_scheduler': decay()}"),
    "dict of steps": configuring(
        "({'optimizer': optimizer, 'lr_scheduler': {'scheduler': decay(), 'interval': 'step'}},)"
    ),
    "every other epoch": configuring("[optimizer], [{'scheduler': decay(), 'frequency': 2}]"),
    "own scheduler step": configuring("[optimizer], [decay()]")
    + """
        def lr_scheduler_step(self, scheduler, metric):
            scheduler.optimizer.param_groups[0]["lr"] = 1e-3 / (1 + self.current_epoch)
    """,
    "clocks": """
        def training_step(self, batch, batch_idx):
            self.log("lr", self.optimizers().param_groups[0]["lr"])
            factor = 1 + self.global_step + 3 * self.current_epoch + 5 * batch_idx
            return {"loss": factor * self.loss(batch)}
    """,
    "hooks": """
        def setup(self, stage):
            self.net.append(nn.Tanh())

        def on_train_start(self):
            self.shift = 0.5

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + self.shift * self.trainer.training, batch[1]
    """,
}


@pytest.mark.parametrize("body", LIKE_THE_TRAINER.values(), ids=LIKE_THE_TRAINER)
@pytest.mark.filterwarnings("ignore")
def test_a_trial_ends_on_the_weights_that_a_real_trainer_does(trials, body):
    made = trials(module(body, "def train_data(): return loader(5, 1)"))
    made.run()
    workload = made.context.workload.definition
    torch.manual_seed(0)
    own = workload.build_model()
    trainer = lightning.Trainer(accelerator="cpu", max_steps=12, barebones=True)
    trainer.fit(own, workload.train_data())
    torch.testing.assert_close(made.model.state_dict(), own.state_dict())


VALIDATION_STEPS = {
    "logged": ("self.log('acc', acc); self.log('val/loss', 2 * loss)", "val/loss"),
    "logged as a float": ("self.log_dict({'valid_loss': 2 * loss.item()})", "valid_loss"),
    "returned by name": ("return {'acc': acc, 'loss': 2 * loss}", "loss"),
    "beside a term": ("self.log_dict({'kl_loss': acc, 'val_loss': 2 * loss})", "val_loss"),
    "accuracy returned too": ("self.log('val_loss', 2 * loss); return acc", "val_loss"),
    "bare accuracy": ("return acc", None),
    "accuracy with loss in its name": ("self.log('gloss_accuracy', acc)", None),
    "terms only": ("self.log_dict({'kl_loss': acc, 'loss_weight': 0.5})", None),
    "metric object": ("self.log('val_loss', torchmetrics.MeanMetric())", None),
    "logger": ("self.logger.experiment.add_image('x', batch[0]); self.all_gather(acc)", None),
}


@pytest.mark.parametrize(("line", "name"), VALIDATION_STEPS.values(), ids=VALIDATION_STEPS)
def test_the_validation_loss_is_named_and_is_never_an_accuracy(trials, line, name):
    body = f"""
        def validation_step(self, batch, batch_idx, dataloader_idx):
            loss, acc = self.loss(batch), self.accuracy(batch)
            {line}
    """
    made = trials(module(body, "import torchmetrics"), steps=6)
    expected = [(2 if name else 1) * loss for loss in trials(steps=6).run().losses]
    assert made.run().losses == pytest.approx(expected)
    assert (f"is '{name}' from" if name else "is training_step()'s") in made.notes


def test_an_assumed_length_is_noted(trials):
    one_cycle = "OneCycleLR(optimizer, 5e-3, total_steps=self.trainer.estimated_stepping_batches)"
    body = configuring(f"[optimizer], [{{'scheduler': {one_cycle}, 'interval': 'step'}}]")
    notes = trials(module(body)).notes
    assert "lasts 20,000 steps" in notes
    assert "warm-up of 5,999 steps is compressed" in notes


def test_a_per_epoch_warm_up_is_compressed_too(job):
    body = configuring("[optimizer], [LinearLR(optimizer, 0.01, total_iters=5)]")
    made = job(module(body), accumulate=4)
    _, optimizer, schedule = made.build(0)
    for _ in range(20):
        schedule.step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(5e-3)
    assert "warm-up of 40 steps" in made.notes["warm-up"]  # 5 epochs of 30 batches, 4 to a step


@pytest.mark.parametrize(
    ("body", "after", "note"),
    [
        (
            configuring("[optimizer], [decay()]"),
            "def train_data(): yield from batches(9, 1)",
            "an epoch to be",
        ),
        (
            configuring(
                "[optimizer], [dict(scheduler=ReduceLROnPlateau(optimizer), monitor='loss')]"
            ),
            "",
            "held still",
        ),
        (
            configuring("[optimizer], [StepLR(optimizer, self.trainer.max_epochs)]"),
            "",
            "667 epochs",
        ),
        (
            "def optimizer_step(self, *arguments): ...",
            "",
            "do not call the LightningModule's optimizer_step",
        ),
    ],
)
def test_departures_from_a_trainer_are_noted(trials, body, after, note):
    assert note in trials(module(body, after)).notes


LOADERS = """
    def setup(self, stage):
        self.train_rows, self.val_rows = loader(30, 1), loader(3, 2)

    def train_dataloader(self):
        return self.train_rows

    def val_dataloader(self):
        return [self.val_rows, loader(1, 9)]
"""


@pytest.mark.parametrize(
    "code",
    [
        module(LOADERS, "del val_data\ntrain_data = build_model"),
        module(
            after=f"del val_data\nclass Rows(L.LightningDataModule):{LOADERS}\ntrain_data = Rows"
        ),
    ],
    ids=["on the module", "DataModule"],
)
def test_lightnings_loaders_give_both_kinds_of_data(trials, code):
    made = trials(code)
    assert made.run().losses == trials().run().losses
    assert "the first of val_dataloader()'s 2 loaders" in made.notes


def test_a_data_modules_batch_hook_runs_and_its_missing_validation_is_held_out(trials):
    after = """
        del val_data

        class train_data(L.LightningDataModule):
            def train_dataloader(self):
                return [{"x": x, "y": y} for x, y in batches(30, 1)]

            def on_after_batch_transfer(self, batch, dataloader_idx):
                return batch["x"], batch["y"]
    """
    made = trials(module(after=after))
    assert made.run().losses == trials("del val_data").run().losses
    assert "held out" in made.notes


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (configuring("optimizer, self.adam()"), "multiple optimizers"),
        (configuring("[optimizer, self.adam()], [decay()]"), "multiple optimizers"),
        (
            configuring("[{'optimizer': optimizer}, {'optimizer': self.adam()}]"),
            "multiple optimizers",
        ),
        (configuring("None"), "returned NoneType, not an optimizer"),
        ("automatic_optimization = False", "manual optimisation is not supported"),
        ("def training_step(self, batch): pass", r"training_step\(\) returned NoneType"),
    ],
)
def test_what_cannot_work_is_refused_with_its_line(trials, body, cause):
    with pytest.raises(AutoprecError, match=rf"model\.py:\d+: .*{cause}"):
        trials(module(body)).run()


@pytest.mark.filterwarnings("ignore")
def test_a_trainers_own_checkpoint_resumes(job):
    code = module(configuring("[optimizer], [decay()]"))
    own = job(code).definition.build_model()
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    trainer.fit(own, torch.utils.data.DataLoader(job().definition.val_data(), batch_size=None))
    trainer.save_checkpoint("last.ckpt")
    made = job(code, checkpoint="last.ckpt")
    model, optimizer, _ = made.build(0)
    torch.testing.assert_close(model.state_dict(), own.state_dict())
    assert optimizer.param_groups[0]["lr"] == pytest.approx(4e-3)
    assert "its place in the schedule" in made.notes["checkpoint"]
