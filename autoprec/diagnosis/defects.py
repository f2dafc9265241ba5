"""A defect: the place in one traced pass where low precision goes wrong."""

from dataclasses import dataclass

import torch

from autoprec.instruments.tracer import Op

_FORMATS = {torch.float16: "fp16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class Defect:
    cause: str
    message: str
    module: str | None
    source: str | None
    op_name: str | None
    op: Op | None = None
    edit: str | None = None
    """A change to the code that removes the defect at its root."""

    @classmethod
    def at(cls, op: Op, cause: str, message: str, edit: str | None = None) -> "Defect":
        # A view's gradient is that of the op behind it, which may be in another module.
        forward = op.forward or op
        return cls(cause, message, forward.module, op.source, forward.name, op, edit)

    @property
    def in_backward(self) -> bool:
        return self.op is not None and self.op.in_backward

    @property
    def site(self) -> tuple[object, ...]:
        """The same for the same defect in another replay."""
        return self.module, self.source, self.op_name, self.in_backward


def format_of(op: Op) -> str:
    return _FORMATS.get(op.dtype, "fp32")


def subject(op: Op) -> str:
    """The op, as the subject of a sentence."""
    plain = op.forward or op
    name = f"the cast to {format_of(plain)}" if plain.name == "_to_copy" else plain.name
    return f"the gradient of {name}" if op.in_backward else name


def number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"
