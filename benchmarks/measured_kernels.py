"""Kernels that others timed on real cards, read from clones of three public repositories.

    git clone https://github.com/baidu-research/DeepBench     # Apache-2.0
    git clone https://github.com/ai-dynamo/aiconfigurator     # Apache-2.0
    git clone https://github.com/sitar-lab/NeuSight           # MIT

Needs pandas, openpyxl and pyarrow.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional

from autoprec.cost.counter import Counter
from autoprec.cost.flops import rnn
from autoprec.cost.op_counts import Kernel, Size
from autoprec.hardware.catalogue import find_gpu

# Of each card and kind in the two large sets, so that neither outweighs the rest.
SAMPLE = 60
# DeepBench and NeuSight time from the host, whose own delay hides a shorter kernel.
SHORTEST_MS = 0.05
DEEPBENCH_CARDS = {"T4": "t4", "V100": "v100", "P100": "p100", "1080Ti": "gtx1080ti"}
AICONFIGURATOR_CARDS = {
    "a100_sxm": "a100-80gb",
    "h100_sxm": "h100sxm",
    "h200_sxm": "h200",
    "l40s": "l40s",
    "b200_sxm": "b200",
}
# The run that each kind of matmul is taken from. SGLang scales each row, and TensorRT-LLM does not.
AICONFIGURATOR_RUNS = (
    ("sglang/0.5.10", "bfloat16", "matmul"),
    ("trtllm/1.3.0rc20", "fp8", "matmul"),
    ("sglang/0.5.10", "fp8", "rowwise_matmul"),
)
NEUSIGHT_CARDS = {
    "NVIDIA A100-SXM4-40GB": "a100",
    "NVIDIA A100 80GB PCIe": "a100-80gb",
    "NVIDIA H100 80GB HBM3": "h100sxm",
    "NVIDIA L4": "l4",
    "Tesla P100-PCIE-16GB": "p100",
    "Tesla T4": "t4",
}

empty = partial(torch.empty, device="meta")


class Measured(NamedTuple):
    source: str
    gpu: str
    kernel: Kernel
    ms: float


def measured_kernels(clones: Path) -> list[Measured]:
    return [
        *_deepbench(clones / "DeepBench/results/train"),
        *_aiconfigurator(clones / "aiconfigurator/aic-core/src/aiconfigurator_core/systems/data"),
        *_neusight(clones / "NeuSight/scripts/asplos/data/dataset/test"),
    ]


def _counted(op: Callable[..., Tensor], *operands: Tensor) -> list[Kernel]:
    """As the estimate would see it, with the backward pass if an operand asks for one."""
    counter = Counter(nn.Linear(1, 1, device="meta"), tf32=False)
    with counter:
        result = op(*operands)
        if result.requires_grad:
            result.backward(torch.empty_like(result))
    return counter.kernels


def _deepbench(folder: Path) -> Iterator[Measured]:
    for card, gpu in DEEPBENCH_CARDS.items():
        book = pd.read_excel(folder / f"DeepBench_NV_{card}.xlsx", sheet_name=None, header=None)
        for title, sheet in book.items():
            if "FP32" in title or "Mixed" in title:
                dtype = torch.float32 if "FP32" in title else torch.float16
                # Only the V100's sheets time the whole of an RNN's backward pass.
                lstms = _deepbench_lstms(sheet, dtype) if gpu == "v100" else ()
                for kernel, ms in (*_deepbench_sheet(sheet, dtype), *lstms):
                    if ms >= SHORTEST_MS:
                        yield Measured("deepbench", gpu, kernel, ms)


def _deepbench_sheet(sheet: pd.DataFrame, dtype: torch.dtype) -> Iterator[tuple[Kernel, float]]:
    tensor = partial(empty, dtype=dtype)
    sections = sheet[0].ffill()
    for row in sheet[sections.eq("Dense Matrix Multiplication") & sheet[5].isin(["N", "T"])].values:
        m, n, k = map(int, row[2:5])
        if m % 8 == n % 8 == k % 8 == 0:  # it pads the others for Tensor Cores
            yield _counted(torch.mm, tensor(m, k), tensor(k, n))[0], row[8]
    is_timed = pd.to_numeric(sheet[14], errors="coerce").notna()
    for row in sheet[sections.eq("Convolution") & is_timed].values:
        width, height, channels, batch, filters, side, other, pad, _, stride = map(int, row[2:12])
        if side == other and channels % 8 == 0:
            convolve = partial(functional.conv2d, stride=stride, padding=pad)
            images = tensor(batch, channels, height, width, requires_grad=True)
            weight = tensor(filters, channels, side, side, requires_grad=True)
            forward, backward, *_ = _counted(convolve, images, weight)
            yield forward, row[13]
            yield backward, row[14] + row[15]


def _deepbench_lstms(sheet: pd.DataFrame, dtype: torch.dtype) -> Iterator[tuple[Kernel, float]]:
    """It leaves out the input's matmul, which torch cannot, so these are put together by hand."""
    is_timed = pd.to_numeric(sheet[6], errors="coerce").notna()
    for row in sheet[sheet[0].ffill().eq("Recurrent Layers - LSTM") & is_timed].values:
        width, batch, steps = map(int, row[2:5])
        weight = 4 * width, width
        traffic = Size(steps * math.prod(weight) * dtype.itemsize)
        for backward, ms in ((False, row[6]), (True, row[7] + row[8])):
            work = rnn((steps, batch, width), [weight], steps, dtype, backward=backward)
            kernel = Kernel("rnn", traffic, Size(work.flops), work.arithmetic(has_tf32=False))
            yield kernel._replace(kind="rnn", launches=2 * steps, matmuls=work.matmuls), ms


def _aiconfigurator(folder: Path) -> Iterator[Measured]:
    for (card, gpu), (run, name, kind) in product(
        AICONFIGURATOR_CARDS.items(), AICONFIGURATOR_RUNS
    ):
        if name == "fp8" and find_gpu(gpu).fp8_tflops is None:
            continue
        table = pd.read_parquet(folder / card / "gemm" / run / "gemm_perf.parquet")
        # Training has a multiple of 128 tokens, and seldom a layer wider than 16,384.
        is_typical = (table.m % 128 == 0) & (table[["n", "k"]].max(axis=1) <= 16_384)
        # An fp8 time includes casting the input, which matters little only in a large product.
        is_large = table[["m", "n", "k"]].min(axis=1) >= (4096 if name == "fp8" else 0)
        tensor = partial(empty, dtype=torch.float8_e4m3fn if name == "fp8" else torch.bfloat16)
        for row in _sample(table[(table.gemm_dtype == name) & is_typical & is_large]):
            kernel = _counted(torch.mm, tensor(row.m, row.k), tensor(row.k, row.n))[0]
            yield Measured("aiconfigurator", gpu, kernel._replace(kind=kind), row.latency)


def _neusight(folder: Path) -> Iterator[Measured]:
    kinds = {
        "linear": lambda r: _counted(torch.mm, empty(r.B * r.M, r.N), empty(r.N, r.K)),
        "bmm": lambda r: _counted(torch.bmm, empty(r.B, r.M, r.N), empty(r.B, r.N, r.K)),
        "elem": lambda r: _counted(torch.add, empty(r.B, r.H), empty(r.B, r.H)),
        "softmax": lambda r: _counted(partial(torch.softmax, dim=-1), empty(r.B, r.H)),
    }
    for kind, count in kinds.items():
        table = pd.read_csv(folder / f"{kind}.csv")
        table = table[table.OPName.isin([kind, "add"]) & (table.Latency >= SHORTEST_MS)]
        for card, gpu in NEUSIGHT_CARDS.items():
            for row in _sample(table[table.Device == card], SAMPLE // 2):
                yield Measured("neusight", gpu, count(row)[0], row.Latency)


def _sample(rows: pd.DataFrame, size: int = SAMPLE) -> Iterator[tuple]:
    return rows.sample(min(size, len(rows)), random_state=0).itertuples()
