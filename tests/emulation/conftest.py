import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autoprec.emulation.numerics import cuda_numerics


class Trace(TorchDispatchMode):
    """Each op's name, with the dtypes of its floating-point operands and results."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
        dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        self.ops.append((op.overloadpacket.__name__, dtypes))
        return result

    def dtypes_of(self, *names):
        return set().union(*(dtypes for name, dtypes in self.ops if name in names))


@pytest.fixture
def trace():
    return Trace()


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def half(request):
    return request.param


@pytest.fixture
def emulated():
    with cuda_numerics(half=True, tf32=False):
        yield


@pytest.fixture(autouse=True)
def _torch_settings():
    """One seeded thread, and the TF32 switches put back afterwards."""
    threads = torch.get_num_threads()
    switches = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = switches
