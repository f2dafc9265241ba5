import pytest
import torch

import autoprec
from autoprec.core.errors import AutoprecError
from autoprec.trials.basic_tasks import Inspect
from autoprec.verdict.judge import Rules, judge
from autoprec.verdict.measures import Pair

LAZY = "def build_model(): return nn.Sequential(nn.LazyLinear(32), nn.LazyBatchNorm1d(), nn.LazyLinear(4))"  # noqa: E501
CHECKPOINTED = """
    from torch.utils.checkpoint import checkpoint

    def build_model():
        return nn.Sequential(nn.Linear(16, 32), nn.Dropout(0.3), nn.Linear(32, 4))

    def compute_loss(model, batch):
        return F.cross_entropy({}, batch[1])
"""
GPT = """
    from transformers import BatchEncoding, GPT2Config, GPT2LMHeadModel

    del compute_loss

    def base():
        sizes = dict(n_layer=1, n_head=2, n_embd=16, n_positions=8, vocab_size=20)
        return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))

    build_model = base

    def counting(count):
        for _ in range(count):
            tokens = (torch.randint(20, (8, 1)) + torch.arange(8)) % 20
            mask = torch.ones_like(tokens)
            yield BatchEncoding({"input_ids": tokens, "attention_mask": mask, "labels": tokens})

    def train_data(): return counting(30)
    def val_data(): return counting(2)
"""


def passes(trials, precision="fp16-mixed"):
    reference = trials.run()
    return judge(Pair(trials.run(precision), reference), Rules()).status == "passed"


def test_the_default_optimizer_is_noted(trials):
    made = trials("del build_optimizer")
    assert "AdamW" in made.notes
    assert made.run().progress > 0


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-master"])
def test_lazy_modules_start_from_the_same_weights_in_every_mode(trials, precision):
    made = trials(LAZY)
    reference, run = made.run(), made.run(precision)
    assert run.fault is None
    assert run.fingerprint == reference.fingerprint
    assert run.losses == pytest.approx(reference.losses, rel=0.01)


def test_a_lazy_module_that_never_runs_is_refused(job):
    code = (
        "def build_model():\n    m = nn.Linear(16, 4)\n    m.spare = nn.LazyLinear(2)\n    return m"
    )
    with pytest.raises(AutoprecError, match="the first batch does not reach"):
        job(code).build(0)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_gradient_checkpointing_changes_no_number(trials, reentrant):
    forward = f"checkpoint(model[1:], model[0](batch[0]), use_reentrant={reentrant})"
    plain = trials(CHECKPOINTED.format("model(batch[0])")).run("fp16-mixed")
    assert (plain.fault, plain.steps) == (None, 12)
    assert trials(CHECKPOINTED.format(forward)).run("fp16-mixed").losses == plain.losses


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_model_that_loads_in_half_has_a_true_fp32_reference(trials, dtype):
    code = f"full = build_model\ndef build_model(): return full().to(torch.{dtype})"
    made = trials(code)
    assert f"loads with {dtype} weights" in made.notes
    assert made.run().losses == trials(code + ".float()").run().losses


def test_float64_weights_are_said_to_escape_every_mode(job):
    made = job("def build_model(): return nn.Linear(16, 4).double()")
    made.build(0)
    assert "stay float64" in made.notes["float64"]


def test_batch_norm_that_train_would_thaw_is_noted(job):
    made = job("def build_model(): return nn.Sequential(nn.BatchNorm1d(16).eval())")
    assert made.build(0)[0][0].training
    assert "model.train()" in made.notes["eval mode"]


@pytest.mark.parametrize("built", ["one", "nn.Sequential(one[0], nn.Linear(32, 4))"])
def test_a_model_that_is_reused_starts_afresh_and_stays_untouched(trials, built):
    made = trials(f"one = build_model()\nbuild_model = lambda: {built}")
    own = made.context.workload.definition.build_model()[0].weight
    before = own.clone()
    first = made.run()
    made.run("bf16-true")
    assert made.run().losses == first.losses
    assert own.dtype == torch.float32
    assert torch.equal(own, before)


@pytest.mark.parametrize(
    "code",
    [
        "def build_model(): return torch.compile(eager(), backend=refuse)",
        "def build_model():\n    m = eager()\n    m.compile(backend=refuse)\n    return m",
        "def build_model():\n    m = eager()\n    m[0] = torch.compile(m[0], backend=refuse)\n"
        "    return m",
        "compute_loss = torch.compile(compute_loss, backend=refuse)",
    ],
    ids=["wrapper", "in place", "one layer", "loss"],
)
def test_compiled_code_runs_eagerly_and_is_noticed(trials, code):
    made = trials(f"eager = build_model\ndef refuse(*_): raise RuntimeError('compiled')\n{code}")
    assert Inspect().execute(made.context).compiles
    assert made.run().losses == trials().run().losses


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_transformers_model_needs_no_compute_loss(trials, checkpointing):
    pytest.importorskip("transformers")
    code = f"""{GPT}
    def build_model():
        model = base().eval()  # as from_pretrained returns it
        if {checkpointing}:
            model.gradient_checkpointing_enable()
        return model
    """
    assert passes(trials(code))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_keeps_its_frozen_base_in_half(trials):
    pytest.importorskip("peft")
    code = f"""{GPT}
    from peft import LoraConfig, get_peft_model

    def build_model():
        config = LoraConfig(r=4, target_modules=["c_attn", "c_fc", "c_proj"], task_type="CAUSAL_LM")
        return get_peft_model(base().half(), config)
    """
    made = trials(code, steps=24)
    assert "loads with float16 weights" in made.notes
    assert passes(made)
    matrices = [p for p in made.model.parameters() if p.ndim == 2]
    assert {(p.requires_grad, p.dtype) for p in matrices} == {
        (True, torch.float32),
        (False, torch.float16),
    }
    made.run()
    assert {p.dtype for p in made.model.parameters() if p.ndim == 2} == {
        torch.float32,
        torch.float16,
    }


def test_a_timm_model(trials):
    try:
        pytest.importorskip("timm")
    except RuntimeError as error:  # a torchvision that was built for another torch
        pytest.skip(str(error))
    code = """
        import timm.optim

        def build_model():
            options = dict(in_chans=1, num_classes=4, drop_path_rate=0.1, img_size=4, patch_size=2)
            return timm.create_model("test_vit", depth=2, **options)

        def compute_loss(model, batch):
            return F.cross_entropy(model(batch[0].view(-1, 1, 4, 4)), batch[1])

        def build_optimizer(model):
            return timm.optim.create_optimizer_v2(model, "adamp", lr=1e-3)
    """
    assert passes(trials(code))


def test_a_class_can_be_build_model_and_its_loading_bar_shows_once(job, capsys):
    made = job("""
        import sys

        class build_model(nn.Linear):
            def __init__(self):
                print("loading", file=sys.stderr)
                super().__init__(16, 4)
    """)
    assert made.build(0)[0] is not made.build(0)[0]
    assert capsys.readouterr().err == "loading\n"


def test_lazy_modules_tune_for_an_emulated_gpu(tune):
    assert tune(LAZY).status == "recommended"


def test_a_lazy_module_can_be_sent_to_cuda(model_file):
    model = model_file("def build_model(): return nn.LazyLinear(4).cuda()")
    result = autoprec.diagnose(model, target="t4", precision="fp16", steps=6, progress=False)
    assert result.status == "healthy"
