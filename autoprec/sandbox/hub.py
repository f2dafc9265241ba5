"""Turns uploads to the Hugging Face Hub, and edits of its repositories, into no-ops."""

import re
import sys
from collections.abc import Callable
from concurrent.futures import Future
from functools import wraps
from types import ModuleType
from typing import Any

from autoprec.torch_compat.import_hooks import once_imported

_CHANGES = re.compile(
    r"(add|create|delete|duplicate|merge|move|permanently|preupload|rename|super_squash|update"
    r"|upload)_\w+|copy_files|batch_bucket_files"
)
_COMMITS = re.compile(r"create_commit|(upload|delete)_(file|files|folder)")


def install() -> None:
    once_imported("huggingface_hub.hf_api", _patch)


def _patch(module: ModuleType) -> None:
    for name in filter(_CHANGES.fullmatch, list(vars(module.HfApi))):
        setattr(module.HfApi, name, _skipped(name, getattr(module.HfApi, name)))
        if hasattr(module, name):  # bound to the module's own client before this patch
            setattr(module, name, getattr(module.api, name))


def _skipped(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def skip(api: Any, *args: Any, **kwargs: Any) -> Any:
        result = _result(name, api.endpoint, kwargs.get("repo_id", args[0] if args else None))
        if not kwargs.get("run_as_future"):
            return result
        future: Future[Any] = Future()
        future.set_result(result)
        return future

    return skip


def _result(name: str, endpoint: str, repo: Any) -> Any:
    """What callers such as the Trainer go on to read."""
    module = sys.modules["huggingface_hub.hf_api"]
    url = f"{endpoint}/{repo if '/' in str(repo) else f'autoprec-trial/{repo}'}"
    if name == "create_repo":
        return module.RepoUrl(url, endpoint=endpoint)
    if _COMMITS.fullmatch(name):
        oid = "0" * 40
        # CommitInfo parses the address, and takes an endpoint only in some versions.
        own = {"_endpoint": endpoint} if "_endpoint" in module.CommitInfo.__annotations__ else {}
        return module.CommitInfo(f"{url}/commit/{oid}", "", "", oid, **own)
    return None
