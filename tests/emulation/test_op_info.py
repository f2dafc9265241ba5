"""The emulation against the dtypes that torch's own tests list for each op on CUDA."""

from itertools import islice

import pytest
import torch

from autoprec.emulation.numerics import cuda_numerics

pytestmark = pytest.mark.filterwarnings("ignore")
# torch lists bf16 for these only once it has seen a GPU that has it.
ASKS_THE_CARD = {"addbmm", "bmm", "matmul", "__rmatmul__", "nn.functional.bilinear"}


def runs(op, dtype, *, backward):
    try:
        for sample in islice(op.sample_inputs("cpu", dtype, requires_grad=backward), 6):
            result = op(sample.input, *sample.args, **sample.kwargs)
            result = result[0] if isinstance(result, tuple | list) else result
            if backward and result.requires_grad:
                result.real.sum().backward()
    except (RuntimeError, NotImplementedError):
        return False
    return True


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_where_the_cpu_and_cuda_differ_the_emulation_does_as_cuda(dtype):
    with torch.backends.__allow_nonbracketed_mutation():  # or the import freezes torch's switches
        from torch.testing._internal.common_methods_invocations import op_db

    differing = [
        op
        for op in op_db
        if op.supports_dtype(dtype, "cuda") != op.supports_dtype(dtype, "cpu")
        and all(op.supports_dtype(torch.float32, device) for device in ("cpu", "cuda"))
        and not (dtype == torch.bfloat16 and op.name in ASKS_THE_CARD)
    ]
    with cuda_numerics(half=True, tf32=False):
        wrong = [
            op.name
            for op in differing
            if runs(op, dtype, backward=dtype in op.supported_backward_dtypes("cuda"))
            != op.supports_dtype(dtype, "cuda")
        ]
    assert differing
    assert wrong == []


def test_an_fp16_transform_takes_only_lengths_that_are_powers_of_two():
    values = torch.randn(6, 16).half()
    with cuda_numerics(half=True, tf32=False):
        found = torch.fft.rfft(values).to(torch.complex64)
        with pytest.raises(RuntimeError, match=r"powers of two, not \[6, 16\]"):
            torch.fft.rfft2(values)
    assert torch.allclose(found, torch.fft.rfft(values.float()), atol=0.02)
