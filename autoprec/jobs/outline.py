"""Telling a training script from a model file without running it, since it would start to train."""

import ast
import shlex
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path

from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown
from autoprec.jobs.workload import MISSPELLING_SIMILARITY, REQUIRED

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_BIND_ANY_NAME = ("exec", "globals", "vars", "locals", "setattr")
_TRAINING = ("backward", "fit")


def require_model_file(path: Path) -> None:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, OSError):
        return  # importing it fails at once too, and says where
    on_import = list(_on_import(tree))
    bound = {name for node in on_import for name in _names_bound(node)}
    bound |= {
        name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names
    }
    called = {_name_of(node.func) for node in on_import if isinstance(node, ast.Call)}
    may_bind_more = bool(bound & {"*", "__getattr__"} or called & set(_BIND_ANY_NAME))
    if may_bind_more and not _trains_on_import(tree, called):
        return
    for name in (name for name in REQUIRED if name not in bound):
        near = get_close_matches(name, bound, n=1, cutoff=MISSPELLING_SIMILARITY)
        hint = f"; found {near[0]}(), so rename it if that is meant" if near else ""
        raise AutoprecError(
            f"{shown(path)} does not define {name}(){hint}. Nothing was run. If it is a training "
            "script, give its command after `--`, as in:\n"
            f"  autoprec tune -- python {shlex.quote(shown(path))}"
        )


def _on_import(node: ast.AST) -> Iterator[ast.AST]:
    """What runs when the file is imported, leaving out the insides of functions and classes."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.If) and ast.unparse(child.test) == "__name__ == '__main__'":
            continue
        yield child
        if not isinstance(child, (*_DEFINITIONS, ast.Lambda)):
            yield from _on_import(child)


def _names_bound(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id


def _trains_on_import(tree: ast.Module, called: set[str | None]) -> bool:
    """Directly, or through one of the file's own functions."""
    functions = (n for n in tree.body if isinstance(n, ast.FunctionDef) and n.name in called)
    inner = (node for function in functions for node in ast.walk(function))
    within = {_name_of(node.func) for node in inner if isinstance(node, ast.Call)}
    return not (called | within).isdisjoint(_TRAINING)


def _name_of(function: ast.expr) -> str | None:
    return getattr(function, "id", None) or getattr(function, "attr", None)
