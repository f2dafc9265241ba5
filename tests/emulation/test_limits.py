import importlib
import runpy

import pytest
import torch
from torch import nn

from autoprec.emulation.approximations import approximations, unsupported_kernel

needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it would work on this GPU")


def explain(action):
    try:
        action()
    except Exception as error:
        return unsupported_kernel(error)
    pytest.fail("nothing was raised")


def test_a_plain_model_has_no_approximations():
    assert approximations(nn.Sequential(nn.Conv1d(2, 2, 1), nn.MultiheadAttention(2, 1))) == []


def test_approximations_name_their_modules():
    encoders = nn.ModuleList(nn.GRU(2, 2) for _ in range(5))
    rnns, cells = approximations(nn.ModuleDict({"encoders": encoders, "cell": nn.LSTMCell(2, 2)}))
    assert "cuDNN" in rnns
    assert "(encoders.0, encoders.1, encoders.2 and 2 more)" in rnns
    assert "(cell)" in cells
    assert "(the whole model)" in approximations(nn.LSTM(2, 2))[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_scripted_and_compiled_modules_are_named():
    parts = {
        "scripted": torch.jit.script(nn.Sequential(nn.Linear(2, 2))),
        "compiled": torch.compile(nn.Linear(2, 2), backend="eager"),
    }
    scripted, compiled = approximations(nn.ModuleDict(parts))
    assert "TorchScript is approximated (scripted)" in scripted
    assert "torch.compile is switched off (compiled)" in compiled


@pytest.mark.parametrize("package", ["tinycudann", "my_fused_cuda"])
def test_a_missing_cuda_package_is_named(package):
    def reworded():
        try:
            importlib.import_module(package)
        except ImportError:
            raise ImportError("please install the fast kernels")  # noqa: B904

    assert f"'{package}'" in explain(lambda: importlib.import_module(package))
    assert f"'{package}'" in explain(reworded)


def test_a_custom_op_with_only_a_cuda_kernel_is_named():
    with torch.library._scoped_library("limits_test", "DEF") as library:
        library.define("fused(Tensor x) -> Tensor")
        library.impl("fused", torch.clone, "CUDA")
        assert "'limits_test::fused'" in explain(lambda: torch.ops.limits_test.fused(torch.ones(1)))

    @torch.library.custom_op("limits_test::newer", mutates_args=(), device_types="cuda")
    def newer(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    assert "'limits_test::newer'" in explain(lambda: newer(torch.ones(1)))


@needs_no_gpu
def test_a_triton_kernel_is_named(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "model.py").write_text(
        "import torch, triton\n"
        "@triton.jit\n"
        "def add_one(x):\n"
        "    pass\n"
        "add_one[(1,)](torch.ones(1))\n"
    )
    assert "Triton kernel 'add_one'" in explain(lambda: runpy.run_path(tmp_path / "model.py"))


@needs_no_gpu
def test_a_cuda_api_is_named():
    assert "torch.cuda.get_device_name" in explain(lambda: torch.cuda.get_device_name())
    assert "at test_limits.py:" in explain(lambda: torch.ones(1, device="cuda"))


@pytest.mark.usefixtures("emulated")
def test_other_errors_are_left_alone():
    def bce():
        with torch.autocast("cpu"):
            nn.BCELoss()(torch.ones(1), torch.ones(1))

    def unrelated_to_a_handled_import():
        try:
            importlib.import_module("tinycudann")
        except ImportError:
            torch.ones(2) @ torch.ones(3)

    assert explain(bce) is None
    assert explain(unrelated_to_a_handled_import) is None
    assert explain(lambda: importlib.import_module("barracuda_loader")) is None
    assert explain(lambda: {}["cuda"]) is None
