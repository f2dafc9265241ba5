import importlib
import pickle
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from autoprec.hardware.devices import Hardware
from autoprec.torch_compat.cuda_on_cpu.cuda_api import redirect_cuda
from autoprec.torch_compat.patching import Patches

T4 = Hardware(
    name="Tesla T4", kind="cuda", label="t4", compute_capability="7.5", memory_gib=16, precisions={}
)
PLACEMENTS = [
    "x.cuda()",
    "x.cuda(0, non_blocking=True)",
    "x.to('cuda')",
    "x.to('cuda:0', torch.float16)",
    "x.to(device=torch.device('cuda'), non_blocking=True)",
    "x.to(0)",
    "x.pin_memory()",
    "x.type(torch.cuda.HalfTensor)",
    "x.type('torch.cuda.LongTensor')",
    "x.new_zeros(2, device='cuda')",
    "torch.cuda.FloatTensor([1, 2])",
    "torch.zeros(2, pin_memory=True)",
    "torch.tensor([1], device='cuda')",
    "torch.as_tensor(x, device='cuda')",
    "torch.arange(3, device=torch.cuda.current_device())",
    "torch.randn_like(x, device='cuda')",
    "torch.rand(2, device='cuda', generator=torch.Generator(device='cuda'))",
    "torch.fft.rfftfreq(4, device='cuda')",
    "torch.signal.windows.hann(4, device='cuda')",
    "nn.Linear(2, 2, device='cuda').weight",
    "nn.LSTM(2, 2).cuda().weight_hh_l0",
    "nn.BatchNorm1d(2).to('cuda', torch.float16).running_mean",
    "nn.Linear(2, 2, device='meta').to_empty(device='cuda').weight",
    "nn.DataParallel(nn.Linear(2, 2).cuda(), device_ids=[0])(x)",
]


def redirected():
    return redirect_cuda(T4, lambda path: path == __file__)


@pytest.fixture
def _redirected(emulated):
    with redirected():
        yield


in_a_model_file = pytest.mark.usefixtures("_redirected")


def evaluate(text, path=__file__):
    return eval(compile(text, path, "eval"), globals(), {"x": torch.ones(2)})


@in_a_model_file
@pytest.mark.parametrize("text", PLACEMENTS)
def test_what_is_sent_to_cuda_stays_on_the_cpu(text):
    assert evaluate(text).device == torch.device("cpu")


@in_a_model_file
def test_other_arguments_keep_their_meaning():
    assert torch.ones(2).to("cuda", torch.float16).dtype == torch.float16
    assert torch.ones(2).type("torch.cuda.LongTensor").dtype == torch.long
    assert torch.ones(2).to("meta").is_meta
    assert torch.ones(2).type() == "torch.FloatTensor"
    assert isinstance(torch.default_generator, torch.Generator)
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros
    with torch.device("meta"):
        assert torch.ones(2).is_meta


@in_a_model_file
def test_cuda_as_the_default_device(monkeypatch):
    # In torch 2.9, unsetting the default leaves state on which `get_default_device` raises.
    monkeypatch.setattr(torch, "_GLOBAL_DEVICE_CONTEXT", type(torch._GLOBAL_DEVICE_CONTEXT)())
    with torch.device("cuda"):
        assert nn.Linear(2, 2).weight.is_cpu
    torch.set_default_device("cuda")
    try:
        assert torch.ones(2).is_cpu
    finally:
        torch.set_default_device(None)


@in_a_model_file
@pytest.mark.parametrize("location", ["cuda", torch.device("cuda", 0), {"cpu": "cuda:1"}])
def test_loading_onto_cuda(tmp_path, location):
    torch.save(torch.arange(3), tmp_path / "saved.pt")
    assert torch.load(tmp_path / "saved.pt", map_location=location).tolist() == [0, 1, 2]


@in_a_model_file
def test_a_pinning_data_loader_runs_without_a_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(list(DataLoader(torch.ones(4, 2), batch_size=2, pin_memory=True))) == 2


@in_a_model_file
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_cudas_autocast_is_the_emulated_one():
    x = torch.ones(2, 2)
    with torch.autocast("cuda"):
        assert (x @ x).dtype == torch.float16
    with torch.cuda.amp.autocast(dtype=torch.bfloat16):
        assert (x @ x).dtype == torch.bfloat16
    with torch.autocast("cpu", torch.bfloat16):  # as autoprec opens it
        assert torch.is_autocast_enabled()
        assert torch.get_autocast_dtype("cuda") == torch.get_autocast_gpu_dtype() == torch.bfloat16
        for off in (torch.autocast("cuda", enabled=False), torch.cuda.amp.autocast(False)):
            with off:
                assert (x @ x).dtype == torch.float32
                assert not torch.is_autocast_enabled("cuda")
            assert (x @ x).dtype == torch.bfloat16
    assert (x @ x).dtype == torch.float32


@in_a_model_file
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("cast_inputs", [None, torch.float32])
@pytest.mark.parametrize("old", [False, True])
def test_custom_fwd_and_bwd(old, cast_inputs, half):
    amp, device = (torch.cuda.amp, {}) if old else (torch.amp, {"device_type": "cuda"})
    seen = []

    class Square(torch.autograd.Function):
        @staticmethod
        @amp.custom_fwd(cast_inputs=cast_inputs, **device)
        def forward(context, x):
            return x @ x

        @staticmethod
        @(amp.custom_bwd if old else amp.custom_bwd(**device))
        def backward(context, gradient):
            seen.append((gradient.float() @ gradient.float()).dtype)
            return gradient

    with torch.autocast("cpu", half):
        result = Square.apply(torch.ones(2, 2, dtype=half, requires_grad=True))
    result.sum().backward()
    assert [result.dtype, *seen] == [cast_inputs or half] * 2


@in_a_model_file
@pytest.mark.parametrize("reentrant", [False, True])
def test_redirection_holds_while_a_checkpoint_recomputes(reentrant, half):
    seen = []

    def block(x):
        with torch.autocast("cuda", enabled=False):
            exact = x @ torch.eye(2, device="cuda")
        seen.append((exact.dtype, (exact @ exact).dtype))
        return exact @ exact

    with torch.autocast("cpu", half):
        result = checkpoint(block, torch.ones(2, 2, requires_grad=True), use_reentrant=reentrant)
    result.sum().backward()
    assert seen == [(torch.float32, half)] * 2


@in_a_model_file
def test_only_the_users_files_see_the_gpu():
    assert torch.cuda.get_device_name(0) == "Tesla T4"
    assert torch.cuda.get_device_capability() == (7, 5)
    assert torch.cuda.get_device_properties(0).total_memory == 16 * 2**30
    assert torch.cuda.is_bf16_supported()
    assert not torch.cuda.is_bf16_supported(including_emulation=False)
    question = "torch.cuda.is_available(), torch.cuda.device_count(), x.is_cuda"
    assert evaluate(question) == (True, 1, True)
    assert evaluate(question, "library.py") == (False, 0, False)


@in_a_model_file
def test_streams_events_and_housekeeping():
    stream, start, end = torch.cuda.Stream(), torch.cuda.Event(True), torch.cuda.Event(True)
    with torch.cuda.device(0), torch.cuda.stream(stream), torch.cuda.nvtx.range("step"):
        start.record()
        torch.ones(2).record_stream(stream)
        end.record()
    torch.cuda.current_stream().wait_stream(stream)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert start.elapsed_time(end) >= 0


@in_a_model_file
def test_attention_runs_when_only_a_cuda_backend_is_allowed():
    x = torch.ones(1, 1, 2, 2)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert nn.functional.scaled_dot_product_attention(x, x, x).equal(x)


@in_a_model_file
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_still_compiles():
    @torch.jit.script
    def shifted(x):
        with torch.autocast("cuda", enabled=False):
            return x.to(torch.float32) + torch.ones(2, device=x.device) + x.new_zeros(2)

    assert shifted(torch.ones(2)).tolist() == [2, 2]


@in_a_model_file
def test_compiled_code_runs_on_the_emulated_kernels():
    def backend(*_):
        raise AssertionError("compiled")

    with torch.autocast("cuda"):
        assert torch.compile(lambda x: x.exp(), backend=backend)(torch.ones(2).half()).itemsize == 4


@in_a_model_file
@pytest.mark.parametrize("device_map", [None, "cuda", {"": 0}])
def test_from_pretrained(tmp_path, device_map):
    transformers = pytest.importorskip("transformers")
    if device_map:
        pytest.importorskip("accelerate")
    saved = transformers.GPT2Model(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1))
    saved.save_pretrained(tmp_path)
    loaded = transformers.GPT2Model.from_pretrained(tmp_path, device_map=device_map).cuda()
    tokens = torch.tensor([[1, 2]], device="cuda")
    assert loaded(tokens).last_hidden_state.equal(saved.eval()(tokens).last_hidden_state)


def test_a_library_imported_later_is_patched(tmp_path, monkeypatch):
    (tmp_path / "imported_later.py").write_text("device = 'cuda'")
    monkeypatch.syspath_prepend(tmp_path)
    with Patches() as patches:
        patches.set("imported_later:device", "cpu")
        library = importlib.import_module("imported_later")
        assert library.device == "cpu"
    assert sys.modules.pop("imported_later").device == "cuda"


def test_everything_is_put_back():
    def state():
        owners = (torch, torch.cuda, torch.Tensor, torch.serialization, torch.amp.autocast_mode)
        return [dict(vars(owner)) for owner in owners], torch.get_autocast_dtype("cpu")

    with redirected():  # imports what it needs
        pass
    before = state()
    with redirected():
        assert state() != before
    assert state() == before
