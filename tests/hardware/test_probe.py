import pynvml
import pytest
import torch

from autoprec.core.errors import AutoprecError
from autoprec.hardware.catalogue import all_gpus
from autoprec.hardware.probe import gpu_count, probe_device
from autoprec.recipes.modes import Mode

FAST, RUNS, ABSENT = "accelerated", "unaccelerated", "unavailable"
NO_TENSOR_CORES = ("p100", "gtx980ti", "gtx1080ti", "gtx1660ti")
FP16_ONLY = ("v100", "v100-32gb", "t4", "rtx2070")
T4 = "Tesla T4", (7, 5)
P100 = "Tesla P100-PCIE-16GB", (6, 0)
NO_KERNELS = {
    torch.float32: RuntimeError(
        "CUDA error: no kernel image is available for execution on the device\nSearch for..."
    )
}
NVML_FAILURES = [
    pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND),
    pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED),
    pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION),
    pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN),
    UnicodeDecodeError("utf-8", b"\xf8", 0, 1, "invalid start byte"),
]
each_failure = pytest.mark.parametrize("error", NVML_FAILURES, ids=lambda e: type(e).__name__)


def formats(hardware):
    """The support for fp16, bf16 and TF32, having checked that all seven modes follow it."""
    modes = hardware.precisions
    assert modes["fp32"] == RUNS
    assert modes["fp16-mixed"] == modes["fp16-master"] == modes["fp16-true"]
    assert modes["bf16-mixed"] == modes["bf16-true"]
    return modes["fp16-mixed"], modes["bf16-mixed"], modes["tf32"]


@pytest.mark.parametrize("gpu", all_gpus(), ids=lambda gpu: gpu.id)
def test_every_card_in_the_catalogue(machine, gpu):
    machine.add(gpu.name, gpu.capability)
    found = probe_device()
    if gpu.id in NO_TENSOR_CORES:
        assert formats(found) == (RUNS, RUNS, ABSENT)
        assert "has no Tensor Cores" in found.notes[0]
    else:
        assert formats(found) == ((FAST, RUNS, ABSENT) if gpu.id in FP16_ONLY else (FAST,) * 3)
    assert found.tensor_cores == (gpu.id not in NO_TENSOR_CORES)
    assert found == gpu.describe().replace(device="cuda:0", memory_gib=15)


@pytest.mark.parametrize(
    ("name", "tensor_cores"),
    [
        *[(name, False) for name in ("GeForce GTX 1650", "NVIDIA T400 4GB", "GeForce MX450")],
        *[(name, True) for name in ("Quadro RTX 4000", "NVIDIA T4G", "NVIDIA TITAN RTX")],
        ("Quadro T2000 with Max-Q Design", False),
    ],
)
def test_turing_with_and_without_tensor_cores(machine, name, tensor_cores):
    machine.add(name, (7, 5))
    assert probe_device().tensor_cores is tensor_cores


@pytest.mark.parametrize(("card", "wheel"), [(P100, "cu126"), (("NVIDIA B200", (10, 0)), "cu130")])
def test_a_card_that_this_torch_has_no_kernels_for(machine, card, wheel):
    machine.add(*card, errors=NO_KERNELS)
    named = probe_device("cuda")
    assert named.precisions == dict.fromkeys(Mode, ABSENT)
    assert "no kernels" in named.warnings[0]
    assert f"download.pytorch.org/whl/{wheel}" in named.warnings[0]
    fallback = probe_device()
    assert (fallback.device, fallback.warnings) == ("cpu", named.warnings[:1])


def test_the_default_is_the_first_card_that_works(machine):
    machine.add(*P100, errors=NO_KERNELS)
    machine.add(*T4)
    found = probe_device()
    assert (found.device, found.label, gpu_count()) == ("cuda:1", "t4", 2)
    assert "P100" in found.warnings[0]


def test_a_full_card_is_not_blamed_on_the_wheel(machine):
    machine.add(*T4, errors={torch.float32: torch.OutOfMemoryError("CUDA out of memory")})
    (warning,) = probe_device("cuda:0").warnings
    assert "out of memory" in warning
    assert "pip install" not in warning


def test_a_format_that_fails_to_run_is_unavailable(machine):
    machine.add(*P100, errors={torch.bfloat16: RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")})
    found = probe_device()
    assert formats(found) == (RUNS, ABSENT, ABSENT)
    assert "CUBLAS_STATUS_NOT_SUPPORTED" in found.notes[-1]


def test_cuda_that_fails_to_start(machine):
    def fail(_index):
        raise RuntimeError("CUDA unknown error")

    machine.add(*T4)
    machine.patch.setattr(torch.cuda, "get_device_properties", fail)
    assert "CUDA unknown error" in probe_device().warnings[0]
    with pytest.raises(AutoprecError, match="CUDA unknown error"):
        probe_device("cuda")


@pytest.mark.parametrize("name", ["Tesla T4", b"Tesla T4"])
@pytest.mark.parametrize(("cuda", "cause"), [(None, "built without CUDA"), ("13.0", "too old")])
def test_a_card_that_only_the_driver_sees(machine, name, cuda, cause):
    machine.build(cuda=cuda)
    machine.add(name, (7, 5), visible=False)
    found = probe_device()
    assert found.device == "cpu"
    assert "(Tesla T4)" in found.warnings[0]
    assert cause in found.warnings[0]
    with pytest.raises(AutoprecError, match=cause):
        probe_device("cuda")


@pytest.mark.parametrize("setting", ["", "-1"])
def test_cards_hidden_on_purpose_raise_no_warning(machine, setting):
    machine.add(*T4, visible=False)
    machine.patch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert (probe_device().device, probe_device().warnings, gpu_count()) == ("cpu", (), 0)
    with pytest.raises(AutoprecError, match=f"CUDA_VISIBLE_DEVICES='{setting}'"):
        probe_device("cuda")


@pytest.mark.parametrize("busy", [0, 1])
def test_load_is_read_from_the_visible_card_and_not_the_drivers_first(machine, busy):
    machine.add(*P100, visible=False)
    machine.add(*T4)
    machine.cards[busy].utilisation = 90
    machine.patch.setenv("CUDA_VISIBLE_DEVICES", "1")
    found = probe_device()
    assert (found.device, found.label, len(found.warnings)) == ("cuda:0", "t4", busy)
    with pytest.raises(AutoprecError, match="sees only cuda:0 with CUDA_VISIBLE_DEVICES='1'"):
        probe_device("cuda:1")


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ({"utilisation": 85}, "85% busy"),
        ({"other_processes": 1}, "another process"),
        ({"other_processes": 2, "uuid_prefix": "MIG-"}, "2 other processes"),
        ({"throttle_bits": 0x4}, "power cap"),
        ({"throttle_bits": 0x8 | 0x40}, "hardware slowdown and heat"),
        ({"throttle_bits": 0x20}, "heat"),
        ({"throttle_bits": 0x80}, "power brake"),
    ],
)
def test_a_busy_or_throttled_card(machine, state, expected):
    machine.add(*T4, **state)
    (warning,) = probe_device().warnings
    assert expected in warning


def test_idle_clocks_and_a_desktop_are_harmless(machine):
    machine.add(*T4, throttle_bits=0x1, utilisation=3)
    assert probe_device().warnings == ()


def test_throttling_on_an_older_driver(machine):
    machine.add(*T4, throttle_bits=0x4)
    missing = pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    machine.break_query("nvmlDeviceGetCurrentClocksEventReasons", missing)
    assert "power cap" in probe_device().warnings[0]


@each_failure
@pytest.mark.parametrize(
    ("query", "warnings_left"),
    [
        ("nvmlInit", 0),
        ("nvmlDeviceGetHandleByUUID", 0),
        ("nvmlDeviceGetUtilizationRates", 2),
        ("nvmlDeviceGetComputeRunningProcesses", 2),
        ("nvmlDeviceGetCurrentClocksEventReasons", 3),
    ],
)
def test_a_failing_query_loses_only_its_own_answer(machine, error, query, warnings_left):
    machine.add(*T4, utilisation=50, throttle_bits=0x4, other_processes=1)
    machine.break_query(query, error)
    found = probe_device()
    assert (found.label, formats(found)) == ("t4", (FAST, RUNS, ABSENT))
    assert len(found.warnings) == warnings_left


@each_failure
@pytest.mark.parametrize("query", ["nvmlDeviceGetName", "nvmlDeviceGetCudaComputeCapability"])
def test_a_card_that_cannot_be_identified_is_still_mentioned(machine, error, query):
    machine.build(cuda=None)
    machine.add(*T4, visible=False)
    machine.break_query(query, error)
    assert "has a GPU" in probe_device().warnings[0]


def test_without_a_driver_the_cpu_is_described(machine):
    machine.break_query("nvmlInit", NVML_FAILURES[0])
    found = probe_device()
    assert (found.kind, found.label, found.warnings) == ("cpu", "cpu", ())
    with pytest.raises(AutoprecError, match="no GPU or no driver"):
        probe_device("cuda")


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("gfx942:sramecc+:xnack-", (FAST, FAST, FAST)),
        ("gfx90a", (FAST, FAST, ABSENT)),
        ("gfx1030", (RUNS, RUNS, ABSENT)),
    ],
)
def test_rocm(machine, architecture, expected):
    machine.build(hip="6.4")
    machine.add("AMD Instinct", (9, 4), architecture=architecture)
    found = probe_device()
    assert (found.kind, found.device, found.compute_capability) == ("rocm", "cuda:0", None)
    assert formats(found) == expected


def test_mps_before_macos_14(machine):
    machine.add_apple_gpu(errors={torch.bfloat16: TypeError("BFloat16 is not supported on MPS")})
    found = probe_device()
    assert found == probe_device("MPS")
    assert (found.kind, formats(found)) == ("mps", (RUNS, ABSENT, ABSENT))


@pytest.mark.parametrize("device", ["t4", "gpu", "cuda:x", "cuda:-1", "cpu:1", "", "mps"])
def test_a_bad_device_is_named(machine, device):
    with pytest.raises(AutoprecError, match=r"is not a device|no mps device"):
        probe_device(device)


def test_this_machine_runs_what_the_probe_says_it_does():
    found = probe_device()
    assert (found.kind in ("cuda", "rocm")) <= (gpu_count() > 0)
    assert torch.ones(2, device=found.device).sum() == 2


@pytest.mark.gpu
@pytest.mark.skipif(not (torch.cuda.is_available() and torch.version.cuda), reason="needs CUDA")
def test_a_real_card():
    found = probe_device("cuda:0")
    assert found.name == torch.cuda.get_device_name(0)
    native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    assert (formats(found)[1] == FAST) == native_bf16


def test_the_install_command_keeps_torchvision_matched(machine, monkeypatch):
    monkeypatch.setattr("autoprec.hardware.gpu.find_spec", lambda name: name == "torchvision")
    machine.add(*P100, errors=NO_KERNELS)
    assert '--force-reinstall "torch<2.15" torchvision --index-url' in probe_device().warnings[0]
