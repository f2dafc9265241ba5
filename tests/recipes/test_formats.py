import pytest
import torch

from autoprec.recipes.formats import BF16, FP16, FP32, format_of


@pytest.mark.parametrize("known", [FP32, BF16, FP16], ids=str)
def test_a_formats_limits_are_its_dtypes(known):
    dtype = getattr(torch, known.dtype)
    limits = torch.finfo(dtype)
    assert format_of(dtype) is known
    assert (known.largest, known.smallest_normal) == (limits.max, limits.smallest_normal)
    assert known.rounding == limits.eps / 2
    zero = torch.zeros((), dtype=dtype)
    assert known.smallest == torch.nextafter(zero, zero + 1).item()
