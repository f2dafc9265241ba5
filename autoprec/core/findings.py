"""A finding: what went wrong, where, and what to do about it."""

from typing import Literal

from autoprec.core.records import Record

Phase = Literal["data", "forward", "backward", "optimizer", "validation"]


class Finding(Record):
    cause: str
    message: str
    """What happened, with the numbers that show it."""
    remedy: str | None = None
    precision: str | None = None
    phase: Phase | None = None
    step: int | None = None
    module: str | None = None
    """A name from `named_modules()`: empty for the model's own forward, None outside it."""
    op: str | None = None
    source: str | None = None
    batch: int | None = None
    """Counted from 0, in the order that the data yields them."""
    sample: int | None = None

    @property
    def place(self) -> str:
        """Where it happened, in one line."""
        parts = [
            self.phase,
            self.step and f"step {self.step}",
            self.batch is not None and f"batch {self.batch}",
            self.sample is not None and f"sample {self.sample}",
            self.module and f"module {self.module}",
            self.op and f"op {self.op}",
            self.source,
        ]
        return ", ".join(part for part in parts if part)
