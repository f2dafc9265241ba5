import importlib
import importlib.machinery
import importlib.util
import sys

import pytest

from autoprec.torch_compat.import_hooks import once_imported


@pytest.fixture
def name(tmp_path, monkeypatch, request):
    name = f"module_of_{request.node.name}"
    (tmp_path / f"{name}.py").write_text("seen = []")
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield name
    sys.modules.pop(name, None)


def test_patches_run_in_order_once_imported(name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    once_imported(name, lambda module: module.seen.append(1))
    once_imported(name, lambda module: module.seen.append(2))
    assert importlib.util.find_spec(name)
    assert name not in sys.modules
    module = importlib.import_module(name)
    once_imported(name, lambda module: module.seen.append(3))
    assert module.seen == [1, 2, 3]
    assert type(module.__spec__.loader) is importlib.machinery.SourceFileLoader


def test_a_module_that_only_another_finder_knows(name, tmp_path):
    class Editable:
        def find_spec(self, wanted, path, target=None):
            if wanted == name:
                return importlib.util.spec_from_file_location(name, tmp_path / f"{name}.py")
            return None

    once_imported(name, lambda module: module.seen.append(1))
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(name)
    sys.meta_path.append(Editable())
    assert importlib.import_module(name).seen == [1]


def test_a_module_that_is_still_running_is_patched_at_its_end(name, tmp_path, monkeypatch):
    (tmp_path / f"{name}.py").write_text(
        "from autoprec.torch_compat.import_hooks import once_imported\n"
        "once_imported(__name__, lambda module: module.seen.append(1))\n"
        "seen = []"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module(name)
    assert module.seen == [1]
    assert type(module.__spec__) is importlib.machinery.ModuleSpec
