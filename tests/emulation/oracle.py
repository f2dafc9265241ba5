"""The dtypes that CUDA's own autocast gives, read from fake CUDA tensors without a GPU.

Run as a program, it prints them as JSON. Fake CUDA tensors can abort the process when they meet
autograd, so tests never make them in their own.
"""

import json
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
LANGUAGE_MODELS = ("gpt2", "bert", "llama")
NO_ANSWER = "needs a real GPU"
_LINES = Path(__file__).with_name("expressions.txt").read_text().splitlines()
EXPRESSIONS = [line for line in _LINES if line and not line.startswith("#")]


def documented() -> set[str]:
    """The expressions on which the manual admits a disagreement."""
    manual = (Path(__file__).parents[2] / "docs/method.md").read_text()
    return {text for text in EXPRESSIONS if f"`{text}`" in manual}


def expression_dtypes(device: str, half: torch.dtype) -> dict[str, str]:
    """Each expression's dtypes under autocast, or that it raises."""
    names: dict[str, Any] = {"torch": torch, "F": nn.functional}
    for prefix, dtype in {"h": half, "f": torch.float32, "d": torch.float64}.items():
        for suffix, rank in {"v": 1, "": 2, "3": 3, "4": 4, "5": 5}.items():
            names[prefix + suffix] = torch.rand((4,) * rank, dtype=dtype, device=device)
    names["labels"] = torch.zeros(4, dtype=torch.long, device=device)
    names["index"] = torch.zeros(4, 4, dtype=torch.long, device=device)
    with _autocast(device, half):
        return {text: _outcome(partial(eval, text, names)) for text in EXPRESSIONS}


def module_dtypes(name: str, device: str, half: torch.dtype) -> dict[str, str]:
    """The dtypes of every module's output in a small, randomly initialised language model."""
    model = _language_model(name)
    weights = {
        path: torch.zeros(tensor.shape, dtype=tensor.dtype, device=device)
        if device == "cuda"
        else tensor
        for path, tensor in (*model.named_parameters(), *model.named_buffers())
    }
    seen = {}
    for path, module in model.named_modules():
        module.register_forward_hook(
            lambda _, __, out, path=path: seen.update({path: _dtypes(out)})
        )
    tokens = torch.ones(2, 8, dtype=torch.long, device=device)
    with _autocast(device, half):
        torch.func.functional_call(model, weights, (tokens,), {"labels": tokens})
    return seen


def _language_model(name: str) -> nn.Module:
    import transformers

    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        name, **sizes, intermediate_size=32, bos_token_id=0, eos_token_id=0, use_cache=False
    )
    head = "AutoModelForMaskedLM" if name == "bert" else "AutoModelForCausalLM"
    with unset_fake_temporarily():
        return getattr(transformers, head).from_config(config)


def cudnn_rnn_dtype(half: torch.dtype) -> str | None:
    """The dtype in which autocast hands an fp32 input to cuDNN. None in a build without it."""
    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_cudnn_rnn", "AutocastCUDA"):
        return None

    class Intercept(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten._cudnn_rnn.default:
                return tuple(torch.empty_like(args[0]) for _ in op._schema.returns)
            return op(*args, **(kwargs or {}))

    values = torch.empty(1, 4, 4, device="cuda")
    # Weights in any other dtype would be flattened, which takes a real GPU.
    weights = [torch.empty(4, 4, dtype=torch.float16, device="cuda")] * 2
    settings = (1, 4, 0, 1, False, 0.0, False, False, [], None)
    with _autocast("cuda", half), Intercept():
        return _dtypes(torch._cudnn_rnn(values, weights, 2, None, values, None, *settings)[0])


@contextmanager
def _autocast(device: str, half: torch.dtype) -> Iterator[None]:
    """`torch.autocast` would switch itself off on finding no GPU."""
    before = torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, True)
    torch.set_autocast_dtype(device, half)
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, before)
        torch.clear_autocast_cache()


def _dtypes(result: Any) -> str:
    tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    return " ".join(str(tensor.dtype).removeprefix("torch.") for tensor in tensors)


def _outcome(compute: Callable[[], Any]) -> str:
    try:
        return _dtypes(compute())
    except RuntimeError as error:
        return NO_ANSWER if re.search("driver|not linked|ATen_cuda", str(error)) else "raises"


class _WithoutDeviceGuards(TorchFunctionMode):
    """Indexing and `contiguous` select the device first, which a CPU build cannot do.

    Autocast has no rule for either, so only the shape of the result matters.
    """

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function not in (Tensor.__getitem__, Tensor.contiguous) or not args[0].is_cuda:
            return function(*args, **(kwargs or {}))
        on_cpu = tree_map_only(Tensor, partial(torch.empty_like, device="cpu"), args)
        result = function(*on_cpu, **(kwargs or {}))
        return torch.empty(result.shape, dtype=result.dtype, device="cuda")


def _answers(half: torch.dtype) -> dict[str, Any]:
    models = LANGUAGE_MODELS if find_spec("transformers") else ()
    for name in models:
        _language_model(name)  # imports what it needs while tensors are still real
    with FakeTensorMode(allow_non_fake_inputs=True), _WithoutDeviceGuards():
        return {
            "expressions": expression_dtypes("cuda", half),
            "rnn": cudnn_rnn_dtype(half),
            **{name: module_dtypes(name, "cuda", half) for name in models},
        }


if __name__ == "__main__":
    # Choosing a cuDNN or fused attention kernel would ask the driver. Autocast comes before that.
    torch.backends.cudnn.enabled = False
    with sdpa_kernel(SDPBackend.MATH):
        json.dump({name: _answers(half) for name, half in HALVES.items()}, sys.stdout)
