import subprocess
import sys

import pytest

from autoprec.core.errors import AutoprecError
from autoprec.hardware.catalogue import all_gpus, find_gpu, label_for, match_gpu


@pytest.mark.parametrize("gpu", all_gpus(), ids=lambda gpu: gpu.id)
def test_a_card_is_found_by_id_and_name_and_its_rates_agree_with_its_description(gpu):
    assert find_gpu(gpu.id) is find_gpu(gpu.name) is gpu
    assert match_gpu(gpu.name) is match_gpu(gpu.name.removeprefix("NVIDIA ")) is gpu
    assert gpu.sources.startswith("https://")
    hardware = gpu.describe()
    assert (hardware.device, hardware.label) == (None, gpu.id)
    rates = {"fp16-mixed": gpu.fp16_tflops, "bf16-mixed": gpu.bf16_tflops, "tf32": gpu.tf32_tflops}
    for mode, rate in rates.items():
        assert (hardware.precisions[mode] == "accelerated") == (rate is not None)
    assert (gpu.fp8_tflops is not None) == (gpu.capability >= (8, 9))


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        *[(name, "t4") for name in ("T4", "tesla-t4", " NVIDIA Tesla T4 ", "TeslaT4", "t4 16GB")],
        *[(name, "rtx3090") for name in ("RTX 3090", "3090", "geforce_rtx_3090")],
        *[(name, "gtx1080ti") for name in ("1080ti", "GTX 1080 Ti")],
        *[(name, "h100sxm") for name in ("H100", "h100 sxm", "h100-80gb")],
        *[(name, "a100") for name in ("A100", "a100-40gb", "A100 SXM")],
        *[(name, "a100-80gb") for name in ("A100 80 GB", "NVIDIA A100 80GB PCIe")],
        *[(name, "h100pcie") for name in ("H100 PCIe", "h100-80gb-pcie")],
        *[(name, "rtxpro6000") for name in ("RTX PRO 6000", "pro6000", "rtx-pro-6000-blackwell")],
        ("H100 NVL", "h100nvl"),
        ("A10", "a10"),
        ("L40", "l40"),
        ("A6000", "rtxa6000"),
        ("Tesla V100", "v100"),
    ],
)
def test_names_are_forgiving(typed, expected):
    assert find_gpu(typed).id == expected


@pytest.mark.parametrize(
    ("typed", "nearest"),
    [
        ("a1000", "a100"),
        ("t400", "t4"),
        ("l40g", "l4"),
        ("gtx 1080", "gtx1080ti"),
        ("RTX 3090 Ti", "rtx3090"),
        ("H200 NVL", "h200"),
        ("RTX 6000", "rtx"),
        ("RTX PRO 6000 Blackwell Max-Q", "rtxpro6000"),
        ("a100 24gb", "a100"),
        ("rtx", "rtx"),
        ("", ""),
    ],
)
def test_another_card_is_never_substituted(typed, nearest):
    with pytest.raises(AutoprecError, match=f"the nearest are {nearest}"):
        find_gpu(typed)


@pytest.mark.parametrize(
    ("reported", "label"),
    [
        ("NVIDIA T400 4GB", "t400-4gb"),
        ("NVIDIA A16", "a16"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000-blackwell-server-edition"),
        ("NVIDIA H200 NVL", "h200-nvl"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "rtx-4090-laptop-gpu"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "a100-sxm4-40gb-mig-1g-5gb"),
        ("AMD Instinct MI250X/MI250", "amd-instinct-mi250x-mi250"),
    ],
)
def test_a_look_alike_gets_its_own_label(reported, label):
    assert match_gpu(reported) is None
    assert label_for(reported) == label


def test_the_catalogue_and_the_estimate_need_no_torch():
    code = "import sys, autoprec.cost.prediction; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
