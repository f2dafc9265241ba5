"""Faults whose cause lies some way from their symptom, and the advice that goes with each."""

from pathlib import Path

import pytest
import yaml

import autoprec

FAULTS = Path(__file__).parents[2] / "suites" / "faults"
EXPECTED = yaml.safe_load((FAULTS / "expected.yaml").read_text())


def diagnose(model, precision, **options):
    target = "t4" if precision.startswith("fp16") else "a100"
    return autoprec.diagnose(model, target=target, precision=precision, progress=False, **options)


@pytest.mark.parametrize("name", sorted(path.name for path in FAULTS.glob("*.py")))
def test_case(name):
    expected = EXPECTED[name]
    result = diagnose(FAULTS / name, expected["precision"])
    if expected["outcome"] == "healthy":
        assert result.status == "healthy"
        return
    first = result.findings[0]
    assert (result.status, first.cause) == ("faulty", expected["cause"])
    assert first.phase in expected["phases"]
    assert f"{name}:" in first.source
    assert first.op == expected.get("op", first.op)
    if "module" in expected:
        assert f"{first.module}.".startswith(f"{expected['module']}.")
    fix = result.fix and result.fix.to_dict()
    assert (fix and {knob: fix[knob] for knob in expected["fix"]}) == expected.get("fix")
    assert result.training_steps < 800


@pytest.fixture
def with_part(model_file):
    """The small model, with a module `part` after its first layer."""

    def write(forward, set_up="pass"):
        return model_file(f"""
            class Part(nn.Module):
                def __init__(self):
                    super().__init__()
                    {set_up}

                def forward(self, x):
                    {forward}

            def build_model():
                model = nn.Sequential(nn.Linear(16, 32))
                model.add_module("part", Part())
                model.add_module("head", nn.Sequential(nn.GELU(), nn.Linear(32, 4)))
                return model
        """)

    return write


def test_a_sum_in_a_python_loop_that_stalls(with_part):
    part = with_part("return sum(x.sigmoid() for _ in range(600)) / 600 - 0.5")
    result = diagnose(part, "bf16-mixed", steps=12)
    assert (result.findings[0].module, result.findings[0].op) == ("part", "add")
    assert "the sum stalls" in result.findings[0].message
    assert result.fix.keep_fp32 == ("part",)


def test_a_trained_weight_that_rounds_to_1_is_not_said_to_fail_in_fp32(with_part):
    part = with_part(
        "return x * 1e-4 / (1 - self.decay)", "self.decay = nn.Parameter(torch.tensor(0.9999))"
    )
    part.write_text(part.read_text().replace("lr=5e-3", "lr=5e-7"))
    first = diagnose(part, "bf16-true", steps=12).findings[0]
    assert (first.cause, first.module) == ("rounding", "part")


def test_state_that_earlier_steps_have_rounded_is_not_said_to_fail_in_fp32(with_part):
    part = with_part(
        "self.share.lerp_(torch.ones_like(self.share), 0.6 * self.training * (self.share < 0.999))"
        "; return x + (1 - self.share).log() / 100",
        "self.register_buffer('share', torch.tensor(0.5))",
    )
    part.write_text(part.read_text().replace("(self.share < 0.999)", "(float(self.share) < 0.999)"))
    result = diagnose(part, "bf16-true", steps=12)
    assert (result.findings[0].cause, result.findings[0].module) == ("rounding", "part")
    assert result.fix.keep_fp32 == ("part",)


def test_tf32_rounding_is_traced_to_its_matmul(with_part):
    part = with_part(
        "return self.mix(x + 3000) - 3000 * self.mix.weight.sum(1)", "self.mix = nn.Linear(32, 32)"
    )
    first = diagnose(part, "tf32", steps=12).findings[0]
    assert (first.cause, first.module, first.op) == ("rounding", "part.mix", "addmm")
    assert "TF32 keeps 10 bits" in first.message


def test_a_backward_that_raises_by_itself_is_tied_to_its_module(model_file):
    model = model_file("""
        class Picky(torch.autograd.Function):
            forward = staticmethod(lambda context, x: 2 * x)

            @staticmethod
            def backward(context, gradient):
                assert gradient.dtype == torch.float32
                return 2 * gradient

        class Part(nn.Module):
            def forward(self, x):
                return Picky.apply(x)

        def build_model():
            return nn.Sequential(nn.Linear(16, 32), Part(), nn.Linear(32, 4))
    """)
    result = diagnose(model, "bf16-mixed", steps=12)
    assert (result.findings[0].phase, result.findings[0].module) == ("backward", "1")
    assert result.fix.keep_fp32 == ("1",)


@pytest.mark.parametrize(
    ("forward", "advice"),
    [
        ("return x.masked_fill(x > 9, torch.finfo(torch.float32).min)", "use -1e4 in place of"),
        ("return x + torch.log2(x.sigmoid() * 1e-9).to(x.dtype) / 30", "inside the logarithm"),
    ],
)
def test_the_advice_fits_the_op(with_part, forward, advice):
    remedy = diagnose(with_part(forward), "fp16-mixed", steps=12).findings[0].remedy
    assert advice in remedy
    assert "finfo" not in remedy


@pytest.mark.parametrize(
    ("turns", "caches"), [(4, True), pytest.param(600, False, marks=pytest.mark.slow)]
)
def test_the_cache_is_on_unless_a_reused_weight_s_gradient_suffers(with_part, turns, caches):
    part = with_part(
        "x = x.float(); "  # or the input's gradient is a long bf16 sum too, whatever the cache does
        f"return torch.stack([self.mix(x[:, :4]) for _ in range({turns})]).float().mean(0)",
        "self.mix = nn.Linear(4, 32)",
    )
    result = autoprec.tune(part, target="a100", precision="bf16-mixed", steps=6, progress=False)
    assert (result.recipe.autocast_cache, result.recipe.keep_fp32) == (caches, ())
    assert caches or "Autocast's cache is off" in result.changes[0]


@pytest.mark.parametrize(("momentum", "kept"), [(0.001, ("part.norm",)), (0.1, None)])
def test_running_statistics_that_bf16_cannot_move(with_part, momentum, kept):
    part = with_part("return self.norm(x + 5)", f"self.norm = nn.BatchNorm1d(32, {momentum=})")
    result = diagnose(part, "bf16-true", steps=30)
    assert (result.fix and result.fix.keep_fp32) == kept
    assert kept is None or "does not move" in result.findings[0].message


def test_a_moving_average_is_watched_under_master_weights_too(project):
    text = (FAULTS / "smoothed_classifier.py").read_text().replace("0.001", "0.0001")
    (project / "model.py").write_text(text)
    assert diagnose("model.py", "fp16-master", steps=18).findings[0].op == "lerp"


@pytest.mark.parametrize(
    ("forward", "op"),
    [
        ("return x + self.table(((9 * x[:, 0]).sigmoid().clamp(max=0.9999) * 64).long())", "mul"),
        ("return x + ((9 * x).tanh() * (1 - 1e-6)).acos()", "acos"),
    ],
)
def test_a_value_that_rounds_up_to_a_bound(with_part, forward, op):
    part = with_part(forward, "self.table = nn.Embedding(64, 32)")
    first = diagnose(part, "fp16-mixed", steps=12).findings[0]
    assert (first.cause, first.module, first.op) == ("rounding", "part", op)
