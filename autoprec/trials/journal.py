"""Finished tasks on disk, so that an interrupted run can resume."""

import hashlib
import json
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from autoprec.core.files import writing
from autoprec.core.records import Record
from autoprec.core.runs import Fault
from autoprec.trials.task import Task


class Journal:
    """Answers by task. Those recorded under another fingerprint are dropped."""

    def __init__(self, path: Path | None, fingerprint: str) -> None:
        self._path = path
        self._fingerprint = hashlib.sha256(fingerprint.encode()).hexdigest()
        self._entries: dict[str, dict[str, Any]] = {}
        self._lock = threading.Lock()
        if path is not None:
            with writing(path):
                self._resume(path)
        self.resumed = len(self._entries)

    def get(self, task: Task[Any]) -> Record | None:
        entry = self._entries.get(_key(task))
        if entry is None:
            return None
        return (Fault if entry["accident"] else task.answer_type).model_validate_json(
            entry["answer"]
        )

    def put(self, task: Task[Any], answer: Record) -> None:
        entry = {
            "run": self._fingerprint,
            "task": _key(task),
            "accident": isinstance(answer, Fault),
            "answer": answer.model_dump_json(),
        }
        with self._lock:
            self._entries[_key(task)] = entry
            if self._path is not None:
                with writing(self._path), self._path.open("a", encoding="utf-8") as file:
                    # A line starts with its break, so that it never continues a torn one.
                    file.write(f"\n{json.dumps(entry)}")

    def discard(self) -> None:
        """The run is over; the next one measures afresh."""
        if self._path is not None:
            self._path.unlink(missing_ok=True)

    def _resume(self, path: Path) -> None:
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError, KeyError, TypeError):  # torn by a kill or a full disk
                entry = json.loads(line)
                if entry["run"] == self._fingerprint:
                    self._entries[entry["task"]] = entry
        if not self._entries:
            path.unlink(missing_ok=True)


def _key(task: Task[Any]) -> str:
    return hashlib.sha256(f"{type(task).__name__} {task.model_dump_json()}".encode()).hexdigest()
