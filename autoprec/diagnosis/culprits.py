"""The op in a traced pass that a finding blames."""

from dataclasses import dataclass

from autoprec.recipes.formats import format_of
from autoprec.tracing.tracer import Op
from autoprec.verdict.findings import Cause, Finding


@dataclass(frozen=True)
class Culprit:
    finding: Finding
    op: Op | None = None
    """None for an exception that no op raised."""
    edit: str | None = None
    """A change to the code that removes the fault at its root."""
    occurrence: int = 0
    """For an exception in a loop, which turn it was in."""

    @classmethod
    def at(cls, op: Op, cause: Cause, message: str, edit: str | None = None) -> "Culprit":
        # A view's gradient is that of the op behind it, which may be in another module.
        forward = op.forward or op
        finding = Finding(
            cause=cause, message=message, module=forward.module, source=op.source, op=forward.name
        )
        return cls(finding, op, edit)

    @property
    def module(self) -> str | None:
        return self.finding.module

    @property
    def in_backward(self) -> bool:
        return self.op is not None and self.op.in_backward

    @property
    def site(self) -> tuple[object, ...]:
        """The same for the same culprit in another replay."""
        return self.module, self.finding.source, self.finding.op, self.in_backward, self.occurrence


def edit_for_constant(constant: float) -> str:
    # Not `finfo.min`: fp32's is often the very constant, and fp16's overflows once it is added to.
    return f"use {'-1e4' if constant < 0 else '1e4'} in place of the constant"


def subject(op: Op) -> str:
    """The op, as the subject of a sentence."""
    plain = op.forward or op
    name = f"the cast to {format_of(plain.dtype)}" if plain.name == "_to_copy" else plain.name
    return f"the gradient of {name}" if op.in_backward else name


def number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"
