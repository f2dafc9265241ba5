"""RecipePrecision in a real Lightning Trainer, against a plain `autoprec.apply` loop."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import autoprec
from autoprec import AutoprecError, Guard, GuardWarning, Recipe
from autoprec.recipes.modes import Mode

lightning = pytest.importorskip("lightning")

from autoprec.integrations.lightning import RecipePrecision  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(num_workers|has no TF32|LeafSpec|predict returned None)"
)

EVERY_FIELD = {
    "keep_fp32": ["net.4"],
    "loss_scale": {"init": 64, "growth_interval": 4},
    "eps": 1e-2,
    "clip_norm": 0.5,
    "lr_scale": 0.5,
    "warmup_steps": 12,
    "amsgrad": True,
}
IMAGES = torch.randn(10, 8, 1, 4, 4, generator=torch.Generator().manual_seed(1))
BATCHES = [(images, (images.mean((1, 2, 3)) > 0).long()) for images in IMAGES]
HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16, None: torch.float32}


@pytest.fixture(autouse=True)
def _torch_switches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matmul, convolution = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    with torch.random.fork_rng():
        yield
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = matmul, convolution


class Head(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        self.seen = y.dtype
        return y


class Classifier(lightning.LightningModule):
    def __init__(self, seed=0, factors=None):
        super().__init__()
        torch.manual_seed(seed)
        self.net = nn.Sequential(
            nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), Head(16, 2)
        )
        self.example_input_array = IMAGES[0]
        self.factors, self.losses, self.seen = factors or {}, [], set()
        self.net[0].register_forward_hook(lambda m, _, y: self.seen.add((m.training, y.dtype)))

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch, index):
        loss = nn.functional.cross_entropy(self(batch[0]).float(), batch[1])
        self.losses.append(loss.item())
        factor = self.factors.get(index, 1.0)
        return None if factor is None else loss * factor

    def validation_step(self, batch):
        self.log("validation", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05, betas=(0.9, 0.9), fused=True)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": self.scheduler, "interval": "step"}]


def loader():
    return DataLoader(BATCHES, batch_size=None)


def trainer_for(recipe, guard=False, **arguments):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    defaults = {"accelerator": "cpu", "max_epochs": 1, "enable_model_summary": False, **quiet}
    plugin = RecipePrecision(recipe, guard=guard)
    return lightning.Trainer(plugins=[plugin], **(defaults | arguments))


def fit(recipe, model=None, **arguments):
    model = model or Classifier()
    trainer_for(recipe, **arguments).fit(model, loader())
    return model


def plain_loop(recipe, model=None, **options):
    model = model or Classifier()
    (optimizer,), _ = model.configure_optimizers()
    precision = autoprec.apply(recipe, model, optimizer, scheduler=model.scheduler, **options)
    for index, batch in enumerate(BATCHES):
        with precision.autocast():
            loss = model.training_step(precision.cast(batch), index)
        if loss is not None:
            precision.backward(loss)
            precision.step()
        else:
            model.scheduler.step()
    return model


def assert_same(model, expected):
    assert model.losses == pytest.approx(expected.losses[-len(model.losses) :], rel=1e-5)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert model.scheduler.last_epoch == expected.scheduler.last_epoch


@pytest.mark.parametrize("mode", Mode)
def test_every_mode_with_every_field(mode):
    recipe, model = Recipe(precision=mode, **EVERY_FIELD), Classifier()
    trainer = trainer_for(recipe, enable_model_summary=True)
    trainer.fit(model, loader(), loader())
    assert_same(model, plain_loop(recipe))
    assert (len(model.losses), model.scheduler.last_epoch) == (10, 10)
    assert model.seen == {(True, HALVES[mode.half]), (False, torch.float32)}
    assert model.net[4].seen == torch.float32
    assert trainer.callback_metrics["validation"].isfinite()


@pytest.mark.parametrize("mode", ["fp16-mixed", "fp16-master"])
def test_accumulation(mode):
    recipe = Recipe(precision=mode, **EVERY_FIELD)
    assert_same(fit(recipe, accumulate_grad_batches=2), plain_loop(recipe, accumulate=2))


@pytest.mark.parametrize("factor", [1e9, None], ids=["overflow", "step returns None"])
def test_a_skipped_step_advances_the_scheduler(factor):
    recipe, factors = Recipe(precision="fp16-mixed", **EVERY_FIELD), {2: factor, 9: factor}
    model = fit(recipe, Classifier(factors=factors))
    assert_same(model, plain_loop(recipe, Classifier(factors=factors)))
    assert model.scheduler.last_epoch == 10


@pytest.mark.parametrize("mode", ["fp16-mixed", "fp16-master", "bf16-true"])
def test_resuming_equals_an_uninterrupted_run(mode):
    recipe = Recipe(precision=mode, **EVERY_FIELD)
    first, resumed = trainer_for(recipe), Classifier(seed=1)
    first.fit(Classifier(), loader())
    first.validate(dataloaders=loader(), model=first.lightning_module, verbose=False)
    first.save_checkpoint("saved.ckpt")
    trainer_for(recipe, max_epochs=2).fit(resumed, loader(), ckpt_path="saved.ckpt")
    assert_same(resumed, fit(recipe, max_epochs=2))

    fresh = Classifier(seed=2)
    trainer_for(recipe).validate(fresh, loader(), ckpt_path="saved.ckpt", verbose=False)
    assert fresh.seen == {(False, torch.float32)}


@pytest.mark.parametrize("mode", ["bf16-mixed", "fp16-master", "bf16-true"])
def test_only_the_training_step_is_reduced(mode):
    class Sampling(Classifier):
        def forward(self, images):
            return self.net[0](images).view(8, -1) if not self.training else self.net(images)

        def training_step(self, batch, index):
            with torch.no_grad():
                self.taught = self.net[0](batch[0]).dtype
            return super().training_step(batch, index)

        def validation_step(self, batch):
            self.results["step"] = self(batch[0])

        test_step = predict_step = validation_step

        def on_validation_end(self):
            self.results["hook"] = self(IMAGES[-1])

    model, plain = Sampling(), Sampling().eval()
    model.results = {}
    trainer = trainer_for(Recipe(precision=mode, channels_last=True, loss_scale=None))
    trainer.fit(model, loader(), loader())
    assert model.taught == HALVES[Mode(mode).half]
    plain.load_state_dict(model.state_dict())
    expected = plain(IMAGES[-1])
    assert torch.equal(model.results.pop("hook"), expected)
    assert torch.equal(model.results.pop("step"), expected)
    for stage in (trainer.test, trainer.predict):
        stage(model, loader())
        assert torch.equal(model.results.pop("step"), expected)


@pytest.mark.parametrize("clip_norm", [None, 0.5])
def test_the_trainers_clipping_acts_once_on_unscaled_gradients(clip_norm):
    recipe = Recipe(precision="fp16-master", **EVERY_FIELD)
    assert_same(fit(recipe.replace(clip_norm=clip_norm), gradient_clip_val=0.5), plain_loop(recipe))


def test_clipping_by_value_does_not_hide_an_overflow():
    class Overflowing(Classifier):
        def on_after_backward(self):
            self.net[0].weight.grad.fill_(torch.inf)

    model = fit("fp16-mixed", Overflowing(), gradient_clip_val=1, gradient_clip_algorithm="value")
    assert torch.equal(model.net[0].weight, Classifier().net[0].weight)


def test_the_guard_keeps_a_nan_from_the_weights(tmp_path):
    with pytest.warns(GuardWarning, match="step 4: the loss is nan"):
        model = fit("bf16-mixed", Classifier(factors={3: torch.nan}), guard=Guard(folder=tmp_path))
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert (model.net[1].num_batches_tracked, model.scheduler.last_epoch) == (9, 10)
    assert torch.equal(torch.load(tmp_path / "step-4.pt")["batch"][0], IMAGES[3])


def test_what_is_not_supported_is_refused():
    class TwoOptimizers(Classifier):
        def configure_optimizers(self):
            return [torch.optim.SGD(self.net[index].parameters()) for index in (0, 4)]

    manual = TwoOptimizers()
    manual.automatic_optimization = False
    with pytest.raises(AutoprecError, match="manual optimisation is not supported"):
        fit("bf16-true", manual)
    assert manual.net[0].weight.dtype == torch.float32
    with pytest.raises(RuntimeError, match="multiple optimizers is only supported with manual"):
        fit("bf16-mixed", TwoOptimizers())
    with pytest.raises(AutoprecError, match="remove gradient_clip_val"):
        fit(Recipe(clip_norm=0.5), gradient_clip_val=2.0)
    with pytest.raises(TypeError, match="FSDP strategy can only work with"):
        lightning.pytorch.strategies.FSDPStrategy(precision_plugin=RecipePrecision("bf16-mixed"))
