"""Every way to train under a recipe skips the same steps, and comes to the same weights."""

import json
from functools import partial

import cloudpickle
import pytest
import torch

import autoprec
from autoprec.frontends.model_file.file_context import ModelFileContext
from autoprec.jobs.workload import FUNCTIONS
from autoprec.reporting.snippets.render import snippet
from autoprec.trials.plan import Plan
from autoprec.trials.setup import Setup
from tests.step import job

# The scale starts too high, and keeps growing back until it overflows again.
SETTINGS = {
    "loss_scale": {"init": 2.0**19, "growth_interval": 2},
    "clip_norm": 0.4,
    "lr_scale": 0.5,
    "warmup_steps": 3,
}
LOADER = torch.utils.data.DataLoader(job.BATCHES, batch_size=None)


def parts():
    model = job.build_model()
    optimizer = job.build_optimizer(model)
    return model, optimizer, job.build_scheduler(optimizer)


def under_apply(recipe):
    model, optimizer, scheduler = parts()
    precision = autoprec.apply(recipe, model, optimizer, scheduler=scheduler)
    for batch in job.BATCHES:
        with precision.autocast():
            loss = job.compute_loss(model, precision.cast(batch))
        precision.backward(loss)
        precision.step()


def in_one_block(recipe):
    model, optimizer, scheduler = parts()
    precision = autoprec.apply(recipe, model, optimizer, scheduler=scheduler)
    with precision.autocast():
        for batch in job.BATCHES:
            precision.backward(job.compute_loss(model, precision.cast(batch)))
            assert all(weight.grad is not None for weight in model.parameters())
            precision.step()


def in_a_trial(recipe):
    functions = {name: getattr(job, name, None) for name in FUNCTIONS}
    pickled = cloudpickle.dumps(autoprec.Workload(**functions))
    context = ModelFileContext(Setup(pickled_workload=pickled, device="cpu"))
    with context.lifetime:
        run = context.train(Plan(recipe=recipe, seed=0, steps=job.STEPS, soak=True))
    assert run.fault is None


def lightning_module():
    model, optimizer, scheduler = parts()

    class Module(pytest.importorskip("lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return job.compute_loss(self.model, batch)

        def configure_optimizers(self):
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return Module()


LIGHTNING = {"accelerator": "cpu", "max_epochs": 1, "barebones": True}


def with_the_lightning_plugin(recipe):
    module = lightning_module()
    from lightning import Trainer

    from autoprec.integrations.lightning import RecipePrecision

    Trainer(plugins=[RecipePrecision(recipe)], **LIGHTNING).fit(module, LOADER)


def trainer():
    transformers = pytest.importorskip("transformers")
    model, *optimizers = parts()
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        "out", max_steps=job.STEPS, max_grad_norm=0, use_cpu=True, **quiet
    )
    made = transformers.Trainer(model, arguments, train_dataset=job.BATCHES, optimizers=optimizers)
    made.get_train_dataloader = lambda: LOADER
    return made


def with_the_trainer_plugin(recipe):
    made = trainer()
    from autoprec.integrations.transformers import with_recipe

    with_recipe(made, recipe).train()


def as_printed(framework, from_script, recipe):
    names = {"data": job.BATCHES, "compute_loss": job.compute_loss, "device": torch.device("cpu")}
    if framework == "lightning":
        names |= {"model": lightning_module(), "your_arguments": LIGHTNING, "data": LOADER}
    elif framework == "transformers":
        names |= {"trainer": trainer()}
    else:
        names |= zip(("model", "optimizer", "scheduler"), parts(), strict=True)
    exec(snippet(recipe, framework, from_script=from_script), names)


WAYS = {
    "apply, in one block": in_one_block,
    "a trial": in_a_trial,
    "the Lightning plugin": with_the_lightning_plugin,
    "the Trainer plugin": with_the_trainer_plugin,
    **{
        f"code for {framework}{', from a script' * from_script}": partial(
            as_printed, framework, from_script
        )
        for framework in ("torch", "accelerate", "lightning", "transformers")
        for from_script in (False, True)
    },
}


@pytest.mark.parametrize("mode", ["fp16-mixed", "fp16-master"])
@pytest.mark.parametrize("way", ["run", *WAYS])
def test_the_same_steps_are_skipped_and_the_same_weights_reached(way, mode, project, run, python):
    def updates_of(train):
        train(autoprec.Recipe(precision=mode, **SETTINGS))
        lines = (project / "updates.jsonl").read_text().splitlines()
        (project / "updates.jsonl").unlink()
        return [json.loads(line) for line in lines]

    expected = updates_of(under_apply)
    found = updates_of(WAYS.get(way, lambda recipe: run(recipe.to_dict(), [python, job.__file__])))
    if way == "a trial":  # it may go on for longer
        found = found[: len(expected)]
    assert 4 <= len(expected) <= job.STEPS - 3
    assert [rate for rate, _ in found] == pytest.approx([rate for rate, _ in expected])
    torch.testing.assert_close([w for _, w in found], [w for _, w in expected], atol=2e-4, rtol=0)
