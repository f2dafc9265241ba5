"""Edits to the suite's models: regressions that `check` must catch, and harmless ones."""

from typing import NamedTuple


class Edit(NamedTuple):
    about: str
    case: str
    row: str | None
    """The check that must fail; None for a harmless edit."""
    replacements: tuple[tuple[str, str], ...]
    native: bool = False
    """Tuned for this machine in bf16-mixed, so that speed is gated, and not for a T4."""

    def apply(self, source):
        for old, new in self.replacements:
            if old not in source:
                raise LookupError(f"{self.case}.py no longer holds {old!r}")
            source = source.replace(old, new)
        return source


def edit(about, case, row, *texts, native=False):
    return Edit(about, case, row, tuple(zip(texts[::2], texts[1::2], strict=True)), native)


_WITHOUT_AUTOCAST = """with torch.autocast("cuda", enabled=False):
            x = self.encoder(self.embed(x) + self.position)"""

# Spins for a quarter of the time since the step before, and only under autocast.
_A_QUARTER_SLOWER = """import time

_steps = {}


def build_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    model.register_forward_pre_hook(
        lambda *_: _steps.update(start=time.process_time(), low=torch.is_autocast_enabled("cpu"))
    )

    def dawdle(*_):
        end = time.process_time() + _steps["low"] * (time.process_time() - _steps["start"]) / 4
        while time.process_time() < end:
            pass

    optimizer.register_step_post_hook(dawdle)
    return optimizer


def _unused(model):"""

_WIDE_INITIALISATION = """def build_model():
    model = _as_before()
    for weight in model.parameters():
        if weight.ndim > 1:
            nn.init.normal_(weight, std=0.5)
    return model


def _as_before():"""

_RESEEDED = """

_build_model, _train_data = build_model, train_data


def build_model():
    torch.rand({draws})  # as reordering two layers' definitions does
    return _build_model()


def train_data():
    batches = list(_train_data())
    return batches[{rotation}:] + batches[:{rotation}]
"""


def reseeded(source, number):
    """The same model from other initial weights and, every other time, in another order."""
    return source + _RESEEDED.format(draws=number + 1, rotation=number % 2 * number)


REGRESSIONS = [
    edit(
        "a removed normalisation",
        "row_encoder",
        "finite",
        "self.ff(self.norm2(x))",
        "self.ff(40 * x)",
    ),
    edit("a mask of -1e9", "next_token", "finite", "torch.finfo(scores.dtype).min", "-1e9"),
    edit("a renamed fp32 module", "sensor_events", "fp32-modules", "self.attn", "self.attention"),
    edit(
        "autocast off around most of the model",
        "patch_transformer",
        "reduced-share",
        "x = self.encoder(self.embed(x) + self.position)",
        _WITHOUT_AUTOCAST,
    ),
    edit(
        "a shrunken loss that underflows",
        "survey_weights",
        "loss-scale",
        "50_000_000",
        "5e13",
        "eps=1e-12",
        "eps=1e-18",
    ),
    edit(
        "activations within 2x of the limit",
        "patch_transformer",
        "headroom",
        "self.embed(x) +",
        "self.embed(30000 * x) / 30000 +",
    ),
    edit(
        "a NaN in the data",
        "digits_cnn",
        "finite",
        "    y = torch.tensor(digits.target)[order]",
        "    y = torch.tensor(digits.target)[order]\n    x[900, 0, 3, 3] = float('nan')",
    ),
    edit(
        "25% more time in the low-precision path",
        "patch_transformer",
        "speed-up",
        "def build_optimizer(model):",
        _A_QUARTER_SLOWER,
        native=True,
    ),
    edit(
        "a summed loss that collapses the scale",
        "stroke_lstm",
        "loss-scale",
        "F.cross_entropy(model(inputs), labels)",
        "1e6 * F.cross_entropy(model(inputs), labels, reduction='sum')",
    ),
    edit("a learning rate of zero", "stroke_lstm", "fp32-learning", "lr=8e-3", "lr=0.0"),
    edit(
        "a learning rate that diverges",
        "clinic_scores",
        "finite",
        "Adam(model.parameters(), lr=2e-3)",
        "SGD(model.parameters(), lr=50.0)",
    ),
    edit(
        "a larger batch",
        "digits_cnn",
        "memory",
        ".split(32)",
        ".split(64)",
    ),
    edit(
        "an offset that rounds the features together",
        "stroke_lstm",
        "gap",
        "states[:, -1])",
        "(states[:, -1] + 4096) - 4096)",
    ),
    edit(
        "a loss that CUDA's autocast refuses",
        "survey_weights",
        "finite",
        'F.cross_entropy(model(x).float(), y, reduction="none")',
        "F.binary_cross_entropy(model(x).float().sigmoid(), F.one_hot(y, 10).float())",
    ),
    edit(
        "a term that makes features grow without bound",
        "patch_transformer",
        "headroom",
        "return self.head(self.norm(x).mean(1))",
        "self.features = self.spread(x)\n        return self.head(self.norm(x).mean(1))",
        "        self.norm = nn.LayerNorm(32)",
        "        self.norm = nn.LayerNorm(32)\n"
        "        self.spread = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))",
        "return F.cross_entropy(model(inputs), labels)",
        "loss = F.cross_entropy(model(inputs), labels)\n"
        "    return loss - 0.1 * model.training * model.features.float().var().log()",
        "lr=4e-3",
        "lr=4e-3, betas=(0.9, 0.9)",
    ),
    edit(
        "an initialisation with std 0.5",
        "row_encoder",
        "fp32-final-loss",
        "def build_model():",
        _WIDE_INITIALISATION,
    ),
    edit(
        "a score that falls in fp32 too",
        "digits_cnn",
        "fp32-metric",
        "model(x).argmax(-1) == y",
        "model(x.flip(-1)).argmax(-1) == y",
    ),
    edit(
        "a loop over the samples of a batch",
        "patch_transformer",
        "step-time",
        "self.embed(x) +",
        "torch.stack([self.embed(sample) for sample in x]) +",
    ),
]

HARMLESS = [
    edit("a comment", "digits_cnn", None, "def build_model():", "# Small.\ndef build_model():"),
    edit("a rename outside keep_fp32", "sensor_events", None, "self.head", "self.classifier"),
    edit(
        "an equivalent refactor",
        "sensor_events",
        None,
        "q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5",
        'torch.einsum("bhqd,bhkd->bhqk", q, k) * q.shape[-1] ** -0.5',
    ),
    edit(
        "a print in the model file",
        "next_token",
        None,
        "    return Predictor()",
        "    print('building')\n    return Predictor()",
    ),
    edit("a slightly lower learning rate", "stroke_lstm", None, "lr=8e-3", "lr=7e-3"),
    edit(
        "another shuffle of the data", "patch_transformer", None, "manual_seed(0)", "manual_seed(7)"
    ),
    edit(
        "a comment, with speed gated",
        "patch_transformer",
        None,
        "def build_model():",
        "# Small.\ndef build_model():",
        native=True,
    ),
    edit(
        "a loss multiplied by four",
        "patch_transformer",
        None,
        "return F.cross_entropy",
        "return 4 * F.cross_entropy",
    ),
    edit("only the checkout moved", "row_encoder", None),
]
