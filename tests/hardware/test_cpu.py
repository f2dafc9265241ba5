import pytest
import torch

from autoprec.hardware import cpu
from autoprec.hardware.probe import probe_device

GRANITE_RAPIDS = ("avx512_bf16", "avx512_fp16", "amx_bf16", "amx_fp16")


@pytest.fixture(autouse=True)
def no_limit(monkeypatch):
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)
    monkeypatch.delenv("DNNL_MAX_CPU_ISA", raising=False)


def with_features(monkeypatch, features):
    found = {"cpu_name": "A CPU", "amx_bf16": False, **dict.fromkeys(features, True)}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: found, raising=False)


def accelerated(hardware):
    assert hardware.precisions["tf32"] == "unavailable"
    return {mode.half for mode, level in hardware.precisions.items() if level == "accelerated"}


@pytest.mark.parametrize(
    ("features", "expected", "note"),
    [
        (("avx2", "f16c"), set(), "no bf16 units"),
        (("avx512_bf16",), {"bf16"}, "AVX512-BF16"),
        (GRANITE_RAPIDS, {"bf16", "fp16"}, "AMX-FP16"),
        (("fp16_arith",), {"fp16"}, "Arm FP16"),
        (("fp16_arith", "bf16", "sve_bf16"), {"bf16", "fp16"}, "SVE BF16"),
    ],
)
def test_kinds_of_cpu(monkeypatch, features, expected, note):
    with_features(monkeypatch, features)
    found = probe_device("cpu")
    assert (found.name, accelerated(found)) == ("A CPU", expected)
    assert note in " ".join(found.notes)


@pytest.mark.parametrize(
    ("limit", "expected"),
    [("AVX2", set()), ("avx512_core_bf16", {"bf16"}), ("ALL", {"bf16", "fp16"})],
)
def test_onednn_can_be_told_to_ignore_units(monkeypatch, limit, expected):
    with_features(monkeypatch, GRANITE_RAPIDS)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    found = probe_device("cpu")
    assert accelerated(found) == expected
    assert sum("ONEDNN_MAX_CPU_ISA" in note for note in found.notes) == 2 - len(expected)


@pytest.mark.parametrize(
    ("cpuinfo", "expected", "note"),
    [
        ("model name\t: Xeon\nflags\t\t: fpu avx2 amx_bf16\n", {"bf16"}, "AMX-BF16"),
        ("Features\t: fp asimd asimdhp svebf16\n", {"bf16", "fp16"}, "SVE BF16"),
        (None, set(), "cannot tell"),
    ],
)
def test_an_older_torch_that_cannot_be_asked(monkeypatch, tmp_path, cpuinfo, expected, note):
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    monkeypatch.setattr(cpu, "_CPUINFO", tmp_path / "cpuinfo")
    if cpuinfo:
        (tmp_path / "cpuinfo").write_text(cpuinfo)
    found = probe_device("cpu")
    assert accelerated(found) == expected
    assert note in found.notes[0]
