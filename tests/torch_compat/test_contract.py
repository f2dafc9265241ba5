"""torch's private names, and every patch of it, stay in one package, and fail loudly."""

import ast
import re
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest
import torch

import autoprec
from autoprec.torch_compat import targets
from autoprec.torch_compat.cuda_on_cpu.cuda_api import redirect_cuda
from autoprec.torch_compat.patching import MissingName, Patches

SOURCES = sorted(Path(autoprec.__file__).parent.rglob("*.py"))
TREES = {path: ast.parse(path.read_bytes()) for path in SOURCES}
# Python's own, Accelerate's and Lightning's.
OTHERS = {"_replace", "_getframe", "_exit", "_accelerate_step_called", "_combined_loader"}


def is_private(name):
    return bool(re.match(r"_[A-Za-z]", name))


def own_private_names():
    """Those that autoprec's own classes define."""
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    methods = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    stored = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    own = methods | {node.attr for node in stored if ast.unparse(node.value) == "self"}
    module = torch.nn.Linear(1, 1)
    return own - {*dir(module), *dir(module.weight), *dir(torch.optim.SGD(module.parameters()))}


def breaches(tree, allowed):
    for node in ast.walk(tree):
        code = ast.unparse(node) if isinstance(node, ast.Attribute | ast.Call) else ""
        is_torch = re.match(r"(torch|nn|Tensor|Optimizer)\.", code)
        if isinstance(node, ast.Attribute):
            is_own = not is_torch and (node.attr in allowed or code == f"self.{node.attr}")
            is_patch = is_torch and isinstance(node.ctx, ast.Store)
            if is_patch or (is_private(node.attr) and not is_own):
                yield code
        elif isinstance(node, ast.Call):
            if re.match(r"[\w.]*(setattr|set_attribute|patch\.object)\((torch|nn|Tensor)\b", code):
                yield code
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = (f"{getattr(node, 'module', '')}.{one.name}".lstrip(".") for one in node.names)
            yield from (name for name in names if re.match(r"torch\b.*\._", name))
        elif isinstance(node, ast.Constant) and re.match(r"torch[\w.]*(:\w|\._)", str(node.value)):
            yield node.value


def test_no_other_package_patches_torch_or_uses_its_private_names():
    allowed = own_private_names() | OTHERS
    outside = {path: tree for path, tree in TREES.items() if "torch_compat" not in path.parts}
    found = [
        (path.name, code) for path, tree in outside.items() for code in breaches(tree, allowed)
    ]
    assert found == []


@pytest.mark.parametrize(
    "code",
    [
        "module._buffers",
        "torch._C",
        "from torch.utils._python_dispatch import TorchDispatchMode",
        "import torch._dynamo",
        "patches.wrap('torch:compile', wrap)",
        "torch.autocast.__enter__ = enter",
        "patches.set_attribute(Tensor, 'numpy', other)",
    ],
)
def test_a_breach_is_noticed(code):
    assert list(breaches(ast.parse(code), own_private_names() | OTHERS))


def test_every_target_exists_in_this_torch():
    def strings(value):
        if isinstance(value, str):
            return [value]
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return [s for part in parts if not isinstance(part, int | None) for s in strings(part)]

    named = strings([value for name, value in vars(targets).items() if name.isupper()])
    named = [name for name in named if ":" in name and "tensorboard" not in name]
    assert len(named) > 30
    for target in named:
        import_module(target.partition(":")[0])
        with Patches() as patches:
            patches.replace(target, lambda original: original)


def test_a_missing_name_is_an_error_that_names_it(monkeypatch):
    monkeypatch.delattr(torch.cuda, "get_device_name")
    t4 = autoprec.probe(target="t4")
    with pytest.raises(MissingName, match=r"torch\.cuda\.get_device_name"):
        redirect_cuda(t4, lambda file: False).__enter__()
    assert torch.zeros.__class__.__name__ == "builtin_function_or_method"  # the rest is undone


def test_no_two_modules_share_a_name():
    names = Counter(path.name for path in SOURCES if path.name != "__init__.py")
    assert [name for name, count in names.items() if count > 1] == []
