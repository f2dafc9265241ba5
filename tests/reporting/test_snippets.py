"""The printed code, run against the real libraries and compared with `autoprec.apply`."""

import ast
import copy
import dataclasses
import inspect
import runpy
import subprocess
import sys
from contextlib import suppress
from itertools import islice, product
from pathlib import Path

import pytest
import torch
import yaml
from click.testing import CliRunner
from torch import nn
from torch._functorch import config
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import autoprec
from autoprec import AutoprecError, Recipe
from autoprec.cli import commands
from autoprec.emulation.numerics import cuda_numerics
from autoprec.jobs.baseline import load_baseline, save_baseline
from autoprec.jobs.results import CandidateRow
from autoprec.recipes.modes import Mode
from autoprec.reporting.snippets import FRAMEWORKS, snippet

pytestmark = pytest.mark.filterwarnings("ignore:.*(num_workers|has no TF32|LeafSpec)")

SUITES = Path(__file__).parents[2] / "suites"
APPLY = """
import autoprec
precision = autoprec.apply(recipe, model, optimizer, guard=False)
for batch in data:
    with precision.autocast():
        loss = compute_loss(model, precision.cast(batch))
    precision.backward(loss)
    precision.step()
"""
AWKWARD_NAME = 'it\'s "{{ x }}"\n\n\n{% raw %} \\ #'
FIELDS = {
    "keep_fp32": [f"parts.{AWKWARD_NAME}"],
    "eps": 1e-2,
    "clip_norm": 0.5,
    "lr_scale": 0.5,
    "warmup_steps": 4,
    "amsgrad": True,
}
SCALE = {"init": 64, "growth_interval": 4}
RECIPES = {
    **{
        str(mode): Recipe(precision=mode, **FIELDS, loss_scale=SCALE if "fp16" in mode else None)
        for mode in Mode
        if not mode.uses_fp8  # these layers are too narrow for it
    },
    "fused fp16-master": Recipe(
        precision="fp16-master", fused_optimizer=True, loss_scale=SCALE, **FIELDS
    ),
    "plain bf16-true": Recipe(precision="bf16-true"),
    "stochastic bf16-true": Recipe(precision="bf16-true", small_updates="stochastic", **FIELDS),
    "compensated bf16-true": Recipe(precision="bf16-true", small_updates="compensated"),
    "unscaled fp16-mixed": Recipe(precision="fp16-mixed", loss_scale=None),
    "unscaled fp16-master": Recipe(precision="fp16-master", loss_scale=None, clip_norm=0.5),
    "scaled bf16-mixed": Recipe(precision="bf16-mixed", loss_scale=SCALE),
    "static fp16-mixed": Recipe(precision="fp16-mixed", loss_scale={"init": 64, "dynamic": False}),
}
INPUTS = torch.randn(10, 16, 4, generator=torch.Generator().manual_seed(1))


@pytest.fixture(autouse=True)
def _global_state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matmul, convolution = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    fast_path = torch.backends.mha.get_fastpath_enabled()
    with torch.random.fork_rng(), config.patch(backward_pass_autocast="same_as_forward"):
        yield
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = matmul, convolution
    torch.backends.mha.set_fastpath_enabled(fast_path)
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


class Probe(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        self.seen = (self.weight.dtype, y.dtype)
        return y


class Network(nn.Module):
    """Returns its loss, and records it with the scale that its gradient arrived at."""

    def __init__(self, overflow_at=None):
        super().__init__()
        torch.manual_seed(0)
        parts = {"first": Probe(4, 8), "norm": nn.LayerNorm(8), "act": nn.Tanh()}
        parts |= {AWKWARD_NAME: nn.ModuleList([Probe(8, 8)]), "tied": Probe(8, 8)}
        self.parts, self.head = nn.ModuleDict(parts), Probe(8, 2)
        self.parts.tied.weight = self.parts[AWKWARD_NAME][0].weight
        for parameter in self.parameters():  # so that master weights start equal however made
            parameter.data = parameter.data.half().float()
        self.overflow_at, self.losses, self.scales = overflow_at, [], []

    def forward(self, x):
        parts = self.parts
        y = parts.tied(parts[AWKWARD_NAME][0](parts.act(parts.norm(parts.first(x)))))
        loss = (self.head(y).float() - x[:, :2].float()).square().mean() + 1
        self.losses.append(loss.item())
        loss = loss * (1e9 if len(self.losses) == self.overflow_at else 1)
        # A hook on the tensor itself would be shown no scale.
        loss.grad_fn.register_prehook(lambda grads: self.scales.append(grads[0].item()))
        return {"loss": loss}

    def dtypes(self):
        probes = [module.seen for module in self.modules() if isinstance(module, Probe)]
        return probes, self.parts.norm.weight.dtype


class Run:
    """What a user has before pasting the code."""

    def __init__(self, overflow_at=None, decay=0.9, fused=False):
        self.model = Network(overflow_at)
        parameters = self.model.parameters()
        self.optimizer = torch.optim.AdamW(parameters, 0.02, (0.9, 0.8), fused=fused)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, decay)
        self.data = DataLoader([{"x": x} for x in INPUTS], batch_size=None)

    def under_apply(self, recipe):
        precision = autoprec.apply(
            recipe, self.model, self.optimizer, scheduler=self.scheduler, guard=False
        )
        for batch in self.data:
            with precision.autocast():
                loss = self.model(**precision.cast(batch))["loss"]
            precision.backward(loss)
            precision.step()
        return self.model


def loop_names(run):
    return {
        **vars(run),
        "device": torch.device("cpu"),
        "compute_loss": lambda model, batch: model(**batch)["loss"],
    }


def lightning_names(run):
    class Module(pytest.importorskip("lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.parts, self.head = run.model.parts, run.model.head

        def training_step(self, batch):
            return run.model(**batch)

        def configure_optimizers(self):
            return [run.optimizer], [{"scheduler": run.scheduler, "interval": "step"}]

    arguments = {"max_epochs": 1, "barebones": True}
    return {"model": Module(), "data": run.data, "your_arguments": arguments}


def transformers_names(run, **changes):
    transformers = pytest.importorskip("transformers")
    arguments = {"use_cpu": True, "max_steps": 10, "save_strategy": "no", "max_grad_norm": 0}
    trainer = transformers.Trainer(
        run.model,
        transformers.TrainingArguments(report_to=[], **arguments | changes),
        train_dataset=run.data.dataset,
        optimizers=(run.optimizer, run.scheduler),
    )
    trainer.get_train_dataloader = lambda: run.data
    return {"trainer": trainer}


def fastai_names(run):
    basics = pytest.importorskip("fastai.basics")

    class Schedule(basics.Callback):
        def after_batch(self):
            run.scheduler.step()

    loaders = basics.DataLoaders(
        basics.DataLoader([(b["x"], b["x"]) for b in run.data], bs=None),
        basics.DataLoader([], bs=None),
    )
    learn = basics.Learner(
        loaders,
        run.model,
        loss_func=lambda output, target: output["loss"],
        opt_func=lambda *_, **__: basics.OptimWrapper(opt=run.optimizer),
        wd_bn_bias=True,
        cbs=Schedule(),
    )
    return {"learn": learn, "optimizer": run.optimizer}


def names_for(framework, run):
    if framework == "accelerate":
        pytest.importorskip("accelerate")
    own = {"lightning": lightning_names, "transformers": transformers_names, "fastai": fastai_names}
    return own.get(framework, loop_names)(run)


def execute(recipe, framework, run, names=None, **options):
    code, names = snippet(recipe, framework, **options), names or names_for(framework, run)
    if framework == "fastai":
        code += "with learn.no_logging():\n    learn.fit(1, lr=0.02)\n"
    exec(code, names)
    return run.model


def assert_same(model, expected):
    assert model.losses == pytest.approx(expected.losses, rel=1e-3)
    assert model.dtypes() == expected.dtypes()
    assert model.scales == expected.scales


CASES = list(product(RECIPES, FRAMEWORKS))


@pytest.mark.parametrize(("name", "framework"), CASES)
def test_the_code_trains_as_apply_does(name, framework):
    model = execute(RECIPES[name], framework, Run())
    assert torch.backends.cuda.matmul.allow_tf32 == (name == "tf32")
    assert_same(model, Run().under_apply(RECIPES[name]))


@pytest.mark.parametrize("field", FIELDS)
def test_the_comparison_would_notice_a_dropped_field(field):
    recipe = RECIPES["fp16-master"]
    without = recipe.replace(**{field: getattr(Recipe(), field)})
    with pytest.raises(AssertionError):
        assert_same(Run().under_apply(without), Run().under_apply(recipe))


@pytest.mark.parametrize(
    ("name", "framework"),
    [case for case in CASES if case[0] in ("fp16-mixed", "fp16-master", "static fp16-mixed")],
)
def test_a_skipped_step_is_handled_as_under_apply(name, framework):
    settings = {"overflow_at": 2, "decay": 0.5}
    settings["fused"] = framework in ("torch", "accelerate", "transformers")
    model = execute(RECIPES[name], framework, Run(**settings))
    assert_same(model, Run(**settings).under_apply(RECIPES[name]))


class Awkward(Network):
    """It loads in bf16, has complex and sparse gradients, and changes a weight between two uses."""

    def __init__(self, overflow_at=None):
        super().__init__()
        self.bfloat16()
        self.parts["table"] = nn.Embedding(4, 4, sparse=True)
        self.head.gain = nn.Parameter(torch.ones((), dtype=torch.cfloat))

    def forward(self, x):
        x = x + self.parts.table(x.argmax(1)) * self.head.gain.abs()
        before = self.parts.first(x)
        self.parts.first.weight.data.neg_()
        loss = super().forward(x + before[:, :4].detach())["loss"]
        return {"loss": loss}


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_code_does_all_that_a_trial_does(framework, cache):
    def run():
        made = Run()
        made.model = Awkward()
        made.optimizer = torch.optim.SGD(made.model.parameters(), 0.02)
        made.scheduler = torch.optim.lr_scheduler.ExponentialLR(made.optimizer, 0.9)
        made.data = DataLoader([{"x": x.bfloat16()} for x in INPUTS], batch_size=None)
        return made

    recipe = Recipe(precision="fp16-mixed", loss_scale=SCALE, clip_norm=0.5, autocast_cache=cache)
    expected = run().under_apply(recipe)
    assert_same(execute(recipe, framework, run()), expected)
    other = run().under_apply(recipe.replace(autocast_cache=not cache))
    assert other.losses != pytest.approx(expected.losses, rel=1e-3)


@pytest.mark.parametrize("mode", ["fp16-mixed", "bf16-true"])
def test_the_code_for_a_script_computes_the_loss_in_fp32(mode):
    model, seen = nn.Sequential(Probe(4, 8), nn.Linear(8, 1), nn.Sigmoid()), []

    def compute_loss(model, batch):
        output = model(batch.x)
        seen.append((output.dtype, batch.x.dtype, torch.is_autocast_enabled("cpu")))
        return output.mean()

    names = loop_names(Run()) | {"model": model, "compute_loss": compute_loss}
    names |= {"optimizer": torch.optim.SGD(model.parameters(), 0.1), "data": [Batch(INPUTS[0])]}
    exec(snippet(Recipe(precision=mode), "torch", from_script=True), names)
    assert seen == [(torch.float32, torch.float32, False)]
    assert model[0].seen[1].itemsize == 2
    assert list(inspect.signature(model.forward).parameters) == ["input"]  # the Trainer reads it


class Convolving(nn.Module):
    """Its evaluation needs the usual layout. It records the dtypes of its calls in training."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.parts = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4))
        self.head = nn.Sequential(Probe(16, 16), nn.LayerNorm(16), Probe(16, 16))
        self.register_buffer("gain", torch.tensor(1.5))
        self.trained, self.evaluated = set(), []

    def forward(self, x):
        y = self.parts(x)
        y = self.head(y.flatten(1) if self.training else y.view(len(y), -1))
        if self.training:
            self.trained.add(self.head[0].seen[1])
        else:
            self.evaluated.append(y)
        return {"loss": (self.gain * y.float()).square().mean()}


IMAGES = torch.randn(2, 16, 2, 4, 4, generator=torch.Generator().manual_seed(1))


def convolving_run():
    run = Run()
    run.model = Convolving()
    run.optimizer = torch.optim.SGD(run.model.parameters(), 0.02)
    run.scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.9)
    run.data = DataLoader([{"x": x} for x in IMAGES], batch_size=None)
    return run


def evaluate(framework, names, run):
    """In the framework's own way."""
    run.model.eval()
    if framework == "lightning":
        type(names["model"]).validation_step = lambda _, batch: run.model(**batch)
        names["trainer"].limit_val_batches = 1.0
        names["trainer"].validate(names["model"], run.data, verbose=False)
    elif framework == "transformers":
        names["trainer"].get_eval_dataloader = lambda _: run.data
        names["trainer"].evaluate(run.data.dataset)
    elif framework == "fastai":
        with names["learn"].no_logging():
            names["learn"].validate(dl=names["learn"].dls.train)
    else:
        with torch.inference_mode():
            run.model(IMAGES[-1])


LAYOUTS = [
    {"precision": "bf16-mixed", "keep_fp32": ["head.2"]},
    {"precision": "bf16-mixed", "channels_last": True},
    {"precision": "bf16-true", "channels_last": True, "keep_fp32": ["head.2"]},
    {"precision": "fp16-master", "loss_scale": SCALE},
    {"precision": "fp8-mixed"},
]


@pytest.mark.parametrize("from_script", [False, True], ids=["model file", "script"])
@pytest.mark.parametrize("keys", LAYOUTS, ids=lambda keys: " ".join([keys["precision"], *keys]))
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_training_is_reduced_and_evaluation_is_not(framework, keys, from_script):
    recipe, run = Recipe(**keys), convolving_run()
    if recipe.fp8:
        pytest.importorskip("torchao")
    names = names_for(framework, run)
    model = execute(recipe, framework, run, names, from_script=from_script)
    assert model.trained == {getattr(torch, recipe.precision.compute.dtype)}
    evaluate(framework, names, run)
    with torch.no_grad():
        model(IMAGES[-1])  # as in a callback, or after training
        plain = Convolving().eval()
        plain.load_state_dict(model.state_dict())
        plain(IMAGES[-1])
    for found in model.evaluated[-2:]:
        assert torch.equal(found, plain.evaluated[0])
    stored = recipe.precision.weights.dtype if recipe.precision.half_optimizer else "float32"
    assert model.head[0].weight.dtype == getattr(torch, stored)
    assert (model.parts[0].weight.stride(1) == 1) == recipe.channels_last


@pytest.mark.parametrize("from_script", [False, True], ids=["model file", "script"])
def test_compiled_training_is_reduced_and_evaluation_is_not(from_script, graphs):
    recipe, run = Recipe(precision="bf16-true", compile=True), Run()
    run.model, plain = (nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)) for _ in "ab")
    run.optimizer = torch.optim.SGD(run.model.parameters(), 0.1)
    run.scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.9)
    names = loop_names(run) | {"compute_loss": lambda model, batch: model(batch["x"]).mean()}
    with torch._dynamo.config.patch(wrap_top_frame=False):
        model = execute(recipe, "torch", run, names, from_script=from_script)
        assert [graph.code.count("nn.linear(") for graph in graphs] == [2]
        plain.load_state_dict(model.state_dict())
        with torch.no_grad():
            assert torch.equal(model(INPUTS[0]), plain(INPUTS[0]))


def train_a_script(recipe, compute_loss):
    run = convolving_run()
    names = loop_names(run) | {"compute_loss": compute_loss}
    return execute(recipe, "torch", run, names, from_script=True)


@pytest.mark.parametrize("mode", ["bf16-mixed", "bf16-true"])
def test_a_scripts_own_disabled_autocast_is_honoured_and_its_teacher_is_reduced(mode):
    seen = []

    def compute_loss(model, batch):
        x = batch["x"].flatten(1)[:, :16]
        with torch.no_grad():
            model.head(x)
        seen.append(model.head[0].seen[1])
        with torch.autocast("cpu", enabled=False):
            output = model.head(x)
        seen.append(model.head[0].seen[1])
        return output.square().mean()

    model = train_a_script(Recipe(precision=mode), compute_loss)
    assert seen == 2 * [torch.bfloat16, torch.float32]
    assert not torch.equal(
        model.head[0].weight, Convolving().head[0].weight.to(model.head[0].weight)
    )


@pytest.mark.parametrize("mode", ["bf16-mixed", "bf16-true"])
def test_a_script_may_checkpoint_a_models_call(mode):
    def weights(call):
        loss_of = lambda model, batch: call(model, batch["x"])["loss"]  # noqa: E731
        return train_a_script(Recipe(precision=mode), loss_of).head.state_dict()

    repeated = weights(lambda model, x: checkpoint(model, x, use_reentrant=False))
    torch.testing.assert_close(repeated, weights(nn.Module.__call__), atol=0, rtol=0)


@pytest.mark.parametrize("mode", ["fp16-master", "bf16-true", "fp16-true"])
def test_half_weights_in_a_script_round_only_the_weights(mode):
    recipe, seen = Recipe(precision=mode, keep_fp32=["head.0"], loss_scale=SCALE), {}
    half, fp32 = getattr(torch, recipe.precision.weights.dtype), torch.float32

    def compute_loss(model, batch):
        for name, module in model.named_modules():
            module.register_forward_hook(
                lambda _, inputs, y, name=name: seen.update({name: (inputs[0], y)})
            )
        return model(batch["x"])["loss"]

    model = train_a_script(recipe, compute_loss)
    norm = fp32 if mode == "fp16-master" else half
    layers = [*model.parts, *model.head]
    stored = fp32 if mode == "fp16-master" else half
    assert [layer.weight.dtype for layer in layers] == [stored, fp32, fp32, norm, stored]
    assert (model.gain.dtype, model.parts[1].running_mean.dtype) == (fp32, fp32)
    assert torch.equal(seen["parts.0"][0], IMAGES[-1])
    outputs = [seen[name][1].dtype for name in ("parts.0", "parts.1", "head.0", "head.1", "head.2")]
    assert outputs == [half, half, fp32, norm, half]


@pytest.mark.parametrize(
    ("own", "recipes", "used"), [(1.0, None, 1), (0.1, None, 0.1), (1.0, 5, 5)]
)
@pytest.mark.parametrize(
    ("mode", "scale"), [("fp16-mixed", SCALE), ("fp16-master", SCALE), ("fp16-master", None)]
)
def test_the_trainers_own_clipping_acts_on_unscaled_gradients(mode, scale, own, recipes, used):
    def run():
        made = Run()
        made.data = DataLoader([{"x": 5 * x} for x in INPUTS], batch_size=None)  # norms above 1
        made.optimizer = torch.optim.SGD(made.model.parameters(), 0.05)
        made.scheduler = torch.optim.lr_scheduler.ExponentialLR(made.optimizer, 0.9)
        return made

    recipe, printed = Recipe(precision=mode, loss_scale=scale, clip_norm=recipes), run()
    model = execute(recipe, "transformers", printed, transformers_names(printed, max_grad_norm=own))
    assert_same(model, run().under_apply(recipe.replace(clip_norm=used)))
    with pytest.raises(AssertionError):
        assert_same(model, run().under_apply(recipe.replace(clip_norm=None if used < 5 else 1)))


@pytest.mark.parametrize(
    ("framework", "mode", "switch"),
    [
        ("transformers", "bf16-mixed", "bf16=True"),
        ("transformers", "fp16-mixed", "fp16=True"),
        ("lightning", "bf16-mixed", 'precision="bf16-mixed"'),
        ("lightning", "fp16-mixed", 'precision="16-mixed"'),
        ("accelerate", "bf16-mixed", 'mixed_precision="bf16"'),
    ],
)
def test_a_recipe_that_a_switch_expresses_is_just_that_switch(framework, mode, switch):
    recipe = Recipe(precision=mode, autocast_cache=True, fused_optimizer=True)
    recipe = recipe.starting_at(1024) if recipe.loss_scale else recipe
    same, new = (
        snippet(recipe, framework, from_script=True, today=t) for t in (Mode(mode), Mode.FP32)
    )
    assert f"keep `{switch}`" in same
    assert f"pass `{switch}`" in new
    assert ("evaluation" in same, "evaluation" in new) == (False, True)
    assert ("loss was tested in fp32" in new) == (framework == "lightning")
    assert "fused=True" in new
    assert new.count("\n") < 10
    assert switch not in snippet(recipe.starting_at(2.0**24), framework, from_script=True)


def test_the_trainers_other_switch_is_turned_off():
    assert "`fp16=True, bf16=False`" in snippet(
        Recipe(precision="fp16-mixed"), "transformers", today=Mode.BF16_MIXED
    )
    assert "`bf16=False, fp16=False`" in snippet(Recipe(), "transformers", today=Mode.FP16_MIXED)


@pytest.mark.parametrize(
    ("framework", "mode"), [("torch", "fp16-mixed"), ("torch", "tf32"), ("lightning", "bf16-mixed")]
)
def test_the_short_code_trains_as_apply_does(framework, mode):
    recipe, options = Recipe(precision=mode), {"from_script": True, "today": Mode.FP32}
    assert snippet(recipe, framework, **options).count("\n") < 16
    model = execute(recipe, framework, Run(decay=1.0), **options)
    assert torch.backends.cuda.matmul.allow_tf32 == (mode == "tf32")
    assert_same(model, Run(decay=1.0).under_apply(recipe))


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("framework", ["transformers", "accelerate"])
def test_the_switch_keeps_the_recipes_setting_of_autocasts_cache(framework, cache):
    run, seen = Run(), set()
    run.model.head.register_forward_hook(
        lambda _, __, y: seen.add((y.dtype, torch.is_autocast_cache_enabled()))
    )
    trainer = framework == "transformers"
    names = transformers_names(run, bf16=True) if trainer else names_for(framework, run)
    execute(Recipe(precision="bf16-mixed", autocast_cache=cache), framework, run, names)
    if trainer:
        names["trainer"].train()
    else:
        names["accelerator"].prepare(run.model)(INPUTS[0])
    assert seen == {(torch.bfloat16, cache)}


def test_show_knows_what_the_script_trains_in(tmp_path):
    saved = load_baseline(SUITES.parent / "tests" / "formats" / "2" / "emulated.yaml")
    row = CandidateRow(precision="bf16-mixed", status="today", reason="", today=True)
    recipe = Recipe(precision="bf16-mixed", autocast_cache=True)
    save_baseline(saved.replace(recipe=recipe, candidates=(row,)), tmp_path / "baseline.yaml")
    shown = CliRunner().invoke(commands.autoprec, ["show", ".", "--for", "transformers"])
    assert "keep `bf16=True`" in shown.output


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    x: torch.Tensor


SUITE_CASES = [p for kind in ("cases", "faults", "verdict") for p in (SUITES / kind).glob("*.py")]


@pytest.mark.parametrize("case", sorted(SUITE_CASES), ids=lambda path: path.stem)
def test_the_loop_trains_each_case_as_apply_does(case):
    expected = yaml.safe_load((case.parent / "expected.yaml").read_text()).get(case.name, {})
    fix = expected.get("fix", {})
    knobs = {"keep_fp32": [fix]} if isinstance(fix, str) else fix
    recipe = Recipe(precision=expected.get("precision", "fp16-mixed"), **knobs)
    job = runpy.run_path(str(case))
    torch.manual_seed(0)
    data = list(islice(job["train_data"](), 3))

    def outcome(code):
        torch.manual_seed(0)
        model, losses = job["build_model"](), []
        optimizer = job["build_optimizer"](model)

        def compute_loss(model, batch):
            losses.append((loss := job["compute_loss"](model, batch)).item())
            return loss

        names = {"model": model, "optimizer": optimizer, "compute_loss": compute_loss}
        names |= {"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)}
        names |= {"data": copy.deepcopy(data), "device": torch.device("cpu"), "recipe": recipe}
        with cuda_numerics(half=True, tf32=False), suppress(RuntimeError):  # some cases raise
            exec(code, names)
        return losses

    assert outcome(snippet(recipe, "torch")) == pytest.approx(outcome(APPLY), 1e-3, nan_ok=True)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_each_field_alone_gives_code_without_autoprec(framework):
    fields = FIELDS | dict.fromkeys(["channels_last", "compile", "fused_optimizer"], True)
    for mode, (field, value), from_script in product(Mode, fields.items(), [False, True]):
        plain = Recipe(precision=mode)
        code = snippet(plain.replace(**{field: value}), framework, from_script=from_script)
        assert "autoprec" not in ast.unparse(ast.parse(code))
        moot = field == "keep_fp32" and not mode.half
        assert moot or code != snippet(plain, framework, from_script=from_script)


def test_a_kept_module_keeps_its_fp32_backward_pass_when_compiled():
    model = nn.Sequential(nn.Linear(4, 2))
    code = snippet(Recipe(precision="fp16-mixed", keep_fp32=["0"]), "torch")
    exec(code, {"model": model, "device": torch.device("cpu"), "data": []})
    with torch.autocast("cpu", torch.float16):
        output = torch.compile(model, backend="aot_eager")(torch.full((1, 4), 1e6))
    output.sum().backward()
    torch.compiler.reset()
    assert (model[0].weight.grad == 1e6).all()


def test_an_unknown_framework():
    with pytest.raises(AutoprecError, match="did you mean 'lightning'"):
        snippet(Recipe(), "lighting")


def test_printing_needs_no_torch():
    code = (
        "import sys; sys.path[:] = sys.argv[1:]; sys.modules['torch'] = None\n"
        "from autoprec import Recipe\n"
        "from autoprec.reporting.snippets import snippet\n"
        "snippet(Recipe(precision='fp16-master'), 'torch')"
    )
    subprocess.run([sys.executable, "-c", code, *sys.path], check=True)
