"""The printed code, run against the real libraries and compared with `autoprec.apply`."""

import ast
import subprocess
import sys
from itertools import product

import pytest
import torch
from torch import nn
from torch._functorch import config
from torch.utils.data import DataLoader

import autoprec
from autoprec import AutoprecError, Recipe
from autoprec.core.modes import Mode
from autoprec.reporting.snippets import FRAMEWORKS, snippet

pytestmark = pytest.mark.filterwarnings("ignore:.*(num_workers|has no TF32|LeafSpec)")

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
    },
    "plain bf16-mixed": Recipe(precision="bf16-mixed"),
    "plain bf16-true": Recipe(precision="bf16-true"),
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
        loss.register_hook(lambda grad: self.scales.append(grad.item()))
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
        precision = autoprec.apply(recipe, self.model, self.optimizer, scheduler=self.scheduler)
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


def transformers_names(run, monkeypatch):
    transformers = pytest.importorskip("transformers")
    construct = transformers.Trainer.__init__

    def with_users_optimizer(self, **arguments):
        construct(self, **arguments, optimizers=(run.optimizer, run.scheduler))

    monkeypatch.setattr(transformers.Trainer, "__init__", with_users_optimizer)
    monkeypatch.setattr(transformers.Trainer, "get_train_dataloader", lambda self: run.data)
    arguments = {"use_cpu": True, "max_steps": 10, "save_strategy": "no", "report_to": []}
    return {"model": run.model, "train_dataset": run.data.dataset, "your_arguments": arguments}


def fastai_names(run):
    basics = pytest.importorskip("fastai.basics")

    class Schedule(basics.Callback):
        def after_batch(self):
            run.scheduler.step()

    loaders = basics.DataLoaders(
        basics.DataLoader([(x, x) for x in INPUTS], bs=None), basics.DataLoader([], bs=None)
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


def allow_fp16_on_the_cpu(monkeypatch):
    """Set Accelerate up as it sets itself up on a GPU, so that its fp16 code runs here."""
    accelerator = pytest.importorskip("accelerate").Accelerator
    construct = accelerator.__init__

    def as_on_a_gpu(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        if self.mixed_precision == "fp16":
            settings = self.scaler_handler.to_kwargs() if self.scaler_handler else {}
            self.native_amp, self.scaler = True, torch.amp.GradScaler("cpu", **settings)

    monkeypatch.setattr(accelerator, "__init__", as_on_a_gpu)


def names_for(framework, run, monkeypatch):
    if framework == "accelerate":
        pytest.importorskip("accelerate")
    if framework == "transformers":
        return transformers_names(run, monkeypatch)
    return {"lightning": lightning_names, "fastai": fastai_names}.get(framework, loop_names)(run)


def execute(recipe, framework, run, monkeypatch):
    if framework in ("accelerate", "transformers"):
        allow_fp16_on_the_cpu(monkeypatch)
    code, names = snippet(recipe, framework), names_for(framework, run, monkeypatch)
    if framework == "fastai":  # its mixed precision has "cuda" written in
        from fastai.callback import fp16

        monkeypatch.setattr(fp16, "autocast", lambda _, **kw: torch.autocast("cpu", **kw))
        monkeypatch.setattr(fp16, "GradScaler", lambda _, **kw: torch.amp.GradScaler("cpu", **kw))
        code = code.replace('startswith("cuda")', 'startswith("")')
        code += "with learn.no_bar(), learn.no_logging():\n    learn.fit(1, lr=0.02)\n"
    exec(code, names)
    return run.model


def assert_same(model, expected):
    assert model.losses == pytest.approx(expected.losses, rel=1e-3)
    assert model.dtypes() == expected.dtypes()
    assert model.scales == expected.scales


def inexpressible(recipe, framework):
    scaled_elsewhere = recipe.loss_scale and recipe.precision is not Mode.FP16_MIXED
    return framework == "transformers" and (scaled_elsewhere or recipe.precision == "fp16-master")


CASES = [(n, f) for n, f in product(RECIPES, FRAMEWORKS) if not inexpressible(RECIPES[n], f)]


@pytest.mark.parametrize(("name", "framework"), CASES)
def test_the_code_trains_as_apply_does(name, framework, monkeypatch):
    model = execute(RECIPES[name], framework, Run(), monkeypatch)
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
def test_a_skipped_step_is_handled_or_the_difference_is_stated(name, framework, monkeypatch):
    stated = "on skipped steps too" in snippet(RECIPES[name], framework)
    settings = {"overflow_at": 2, "decay": 1.0 if stated else 0.5}
    settings["fused"] = framework in ("torch", "accelerate", "transformers")
    model = execute(RECIPES[name], framework, Run(**settings), monkeypatch)
    assert_same(model, Run(**settings).under_apply(RECIPES[name]))


@pytest.mark.parametrize("framework", ["accelerate", "transformers", "fastai"])
def test_the_code_stops_where_a_framework_would_silently_use_fp32(framework, monkeypatch):
    if framework == "accelerate":
        monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    names = names_for(framework, Run(), monkeypatch)
    with pytest.raises(AssertionError, match="would train in fp32"):
        exec(snippet(Recipe(precision="fp16-mixed"), framework), names)


@pytest.mark.parametrize("name", [n for n in RECIPES if inexpressible(RECIPES[n], "transformers")])
def test_what_the_trainer_cannot_express_gets_a_reason_and_no_code(name):
    code = snippet(RECIPES[name], "transformers")
    assert not ast.parse(code).body
    assert "cannot express" in code


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_each_field_alone_gives_code_without_autoprec(framework):
    for mode, (field, value) in product(Mode, FIELDS.items()):
        plain = Recipe(precision=mode)
        code = snippet(plain.replace(**{field: value}), framework)
        assert "autoprec" not in ast.unparse(ast.parse(code))
        moot = inexpressible(plain, framework) or (field == "keep_fp32" and not mode.half)
        assert moot or code != snippet(plain, framework)
    assert len(snippet(Recipe(precision="bf16-mixed"), framework).splitlines()) <= 16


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
