"""Finished tasks on disk, so that an interrupted run can resume."""

import hashlib
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from autoprec.core.errors import AutoprecError
from autoprec.core.files import write_atomically, writing
from autoprec.core.records import Record
from autoprec.process.inputs import digest_of
from autoprec.trials.task import Task
from autoprec.verdict.findings import Fault


class _Entry(Record):
    job: str
    task: str
    answer: str
    is_accident: bool
    hang_timeout: float
    sources: dict[str, str]


class Journal:
    """Answers by task. Those of another job, or of code or data that has changed, are dropped."""

    def __init__(
        self, path: Path | None, job: str, code: Path | None = None, hang_timeout: float = 0.0
    ) -> None:
        """`code` is the model file's folder."""
        self._path, self._hang_timeout = path, hang_timeout
        self._job = hashlib.sha256(job.encode()).hexdigest()
        self._entries: dict[str, _Entry] = {}
        self._unwritten: list[_Entry] = []
        self._noted: set[str] = set()
        self._lock = threading.RLock()
        if path is not None:
            self._resume(path, code)
        self.resumed = len(self._entries)

    def get(self, task: Task[Any]) -> Record | None:
        entry = self._entries.get(_key(task))
        if entry is None:
            return None
        try:
            kind = Fault if entry.is_accident else task.answer_type
            return kind.model_validate_json(entry.answer)
        except ValueError:  # written by another build of autoprec
            return None

    def put(self, task: Task[Any], answer: Record, sources: dict[str, str]) -> None:
        entry = _Entry(
            job=self._job,
            task=_key(task),
            answer=answer.model_dump_json(),
            is_accident=isinstance(answer, Fault),
            hang_timeout=self._hang_timeout,
            sources={} if isinstance(answer, Fault) else self._new_among(sources),
        )
        with self._lock:
            self._entries[entry.task] = entry
            self._unwritten.append(entry)
            # When a whole job is killed the worker may go first. So an accident is written only
            # with the next answer, which shows that this process was not going down with it.
            if not entry.is_accident:
                self.flush()

    def flush(self) -> None:
        with self._lock:
            entries, self._unwritten = self._unwritten, []
            if self._path is not None and entries:
                with writing(self._path), self._path.open("a", encoding="utf-8") as file:
                    file.write(_lines(entries))
                    file.flush()
                    os.fsync(file.fileno())

    def forget_accidents(self) -> None:
        """The run ends in an error. If an accident was the cause, the next must try again."""
        kept = [entry for entry in self._entries.values() if not entry.is_accident]
        if self._path is not None and len(kept) < len(self._entries):
            with suppress(AutoprecError):  # the first error is the one to report
                write_atomically(self._path, _lines(kept))

    def discard(self) -> None:
        """The run is over; the next one measures afresh."""
        if self._path is not None:
            with writing(self._path):
                self._path.unlink(missing_ok=True)

    def _new_among(self, sources: dict[str, str]) -> dict[str, str]:
        """A data set may have thousands of files, so each is written once."""
        with self._lock:
            names = sources.keys() - self._noted
            self._noted.update(names)
        return {name: sources[name] for name in names}

    def _resume(self, path: Path, code: Path | None) -> None:
        with writing(path):
            lines = path.read_bytes().splitlines() if path.exists() else []
        for line in lines:
            with suppress(ValueError):  # torn by a kill or a full disk
                entry = _Entry.model_validate_json(line)
                outdated = entry.is_accident and entry.hang_timeout != self._hang_timeout
                if entry.job == self._job and not outdated:
                    self._entries[entry.task] = entry
        # The job's fingerprint misses the data, and a file that is first imported in a trial.
        sources = {source for entry in self._entries.values() for source in entry.sources.items()}
        if code and any(digest_of(name, code) != known for name, known in sources):
            self._entries.clear()
        if not self._entries:
            self.discard()


def _lines(entries: list[_Entry]) -> str:
    # A line starts with its break, so that it never continues a torn one.
    return "".join(f"\n{entry.model_dump_json()}" for entry in entries)


def _key(task: Task[Any]) -> str:
    return hashlib.sha256(f"{type(task).__name__} {task.model_dump_json()}".encode()).hexdigest()
