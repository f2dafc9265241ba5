"""Our rules against the installed torch: its header, its dispatcher and fake CUDA tensors."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from autoprec.emulation.autocast import cuda_rules
from autoprec.emulation.numerics import cuda_numerics
from autoprec.torch_compat.overrides import registered_ops
from tests.emulation import oracle

MACROS = {
    "LOWER_PRECISION_FP": "half",
    "FP32": "fp32",
    "FP32_SET_OPT_DTYPE": "fp32_unless_dtype_given",
    "DIFFERENT_REDISPATCH_SIGNATURE": "fp32_result",
    "PROMOTE": "widest",
}


@pytest.fixture(scope="module")
def answers():
    run = subprocess.run([sys.executable, oracle.__file__], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return {oracle.HALVES[name]: found for name, found in json.loads(run.stdout).items()}


def rules_in_header():
    header = Path(torch.__file__).parent / "include/ATen/autocast_mode.h"
    text = header.read_text().replace("\\\n", " ")
    rules = {}
    for macro, body in re.findall(r"#define AT_FORALL_(\w+)\(_\)(.*)", text):
        names = re.findall(r'"([\w.]+)"', body) or re.findall(r"\s_\(([\w, ]+)\)", body)
        rules |= {name.replace(", ", "."): MACROS[macro] for name in names}
    return rules


def test_every_op_that_cuda_autocasts_has_a_rule():
    assert cuda_rules().keys() == registered_ops("AutocastCUDA")


def test_the_rules_are_those_in_torchs_header():
    # These are registered in source files that torch does not install.
    elsewhere = {"binary_cross_entropy", "linalg_matrix_sqrth"}
    ours = {op: rule for op, rule in cuda_rules().items() if rule != "cudnn_only"}
    assert {op: ours[op] for op in ours.keys() - elsewhere} == rules_in_header()


@pytest.mark.usefixtures("emulated")
def test_expressions_agree_with_fake_cuda_except_as_documented(answers, half):
    expected = answers[half]["expressions"]
    answered = {text for text in expected if expected[text] != oracle.NO_ANSWER}
    ours = oracle.expression_dtypes("cpu", half)
    wrong = {text for text in answered if ours[text] != expected[text]}
    assert {text: (ours[text], expected[text]) for text in wrong - oracle.documented()} == {}
    assert len([text for text in answered - wrong if ours[text] != "raises"]) >= 185


def test_the_cpus_own_autocast_would_fail_that_comparison(answers, half):
    expected = answers[half]["expressions"]
    stock = oracle.expression_dtypes("cpu", half)
    assert sum(stock[text] != expected[text] for text in expected) > 50


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize("name", oracle.LANGUAGE_MODELS)
def test_every_module_of_a_language_model_agrees_with_fake_cuda(answers, name, half):
    pytest.importorskip("transformers")
    expected = answers[half][name]
    assert {"float32", str(half).removeprefix("torch.")} <= set(expected.values())
    assert oracle.module_dtypes(name, "cpu", half) == expected


@pytest.mark.usefixtures("emulated")
def test_an_rnn_runs_in_the_dtype_that_cudnn_would_be_given(answers, half):
    if answers[half]["rnn"] is None:
        pytest.skip("this build of torch has no cuDNN")
    with torch.autocast("cpu", half):
        output, _ = nn.RNN(4, 4)(torch.randn(1, 4, 4))
    assert str(output.dtype) == f"torch.{answers[half]['rnn']}"


@pytest.mark.usefixtures("emulated")
def test_bce_loss_is_refused_under_autocast_only(half):
    probabilities = torch.full((4,), 0.5)
    with torch.autocast("cpu", half), pytest.raises(RuntimeError, match="BCEWithLogitsLoss"):
        nn.BCELoss()(probabilities, probabilities)
    assert nn.BCELoss()(probabilities, probabilities).isfinite()


@pytest.mark.usefixtures("emulated")
def test_a_sum_that_overflows_on_the_cpu_does_not():
    with torch.autocast("cpu", torch.float16):
        assert torch.full((100,), 1000.0, dtype=torch.float16).sum() == 100_000


def test_the_cpus_rules_return_when_the_last_context_closes():
    def exp_dtype():
        with torch.autocast("cpu", torch.bfloat16):
            return torch.ones(1, dtype=torch.bfloat16).exp().dtype

    before = registered_ops("AutocastCPU")
    with cuda_numerics(half=True, tf32=False):
        with cuda_numerics(half=True, tf32=True):
            assert exp_dtype() == torch.float32
        assert exp_dtype() == torch.float32
    assert exp_dtype() == torch.bfloat16
    assert registered_ops("AutocastCPU") == before
