"""An exception that a precision provoked, and the edit that fits it."""

import re

from autoprec.core.user_code import one_line
from autoprec.diagnosis.culprits import Culprit, edit_for_constant
from autoprec.diagnosis.replay import Raised
from autoprec.verdict.findings import Cause, Finding

_BAD_INDEX = re.compile(r"out of (range|bounds)")
_MIXED_DTYPES = re.compile(r"Half|BFloat16|float16")


def culprit_of_exception(raised: Raised) -> Culprit:
    op, name = raised.op, raised.op and raised.op.name
    cause: Cause
    cause, message, edit = "unsupported", one_line(raised.error), None
    if op and op.selectors and _BAD_INDEX.search(message):
        maker = op.selectors[0]
        message = f"an index made from {maker.name} rounds out of range in {name}: {message}"
        return Culprit.at(maker, "rounding", message, "compute it from `.float()` values")
    if "without overflow" in message:
        constant = max(op.constants if op else (), key=abs, default=None)
        value = "a constant" if constant is None else f"the constant {constant:g}"
        cause, edit = "overflow", edit_for_constant(constant or -1.0)
        message = f"{name or 'an op'} raises, because half precision cannot hold {value}."
    elif _MIXED_DTYPES.search(message) and re.search(r"Float\b|float\b|float32", message):
        edit = "cast one operand to the other's dtype, as with `.to(x.dtype)`"
        if raised.in_custom_backward:
            edit = "decorate this Function with `torch.amp.custom_fwd` and `custom_bwd`"
    place = {"module": raised.module, "source": raised.source, "op": name or None}
    return Culprit(Finding(cause=cause, message=message, **place), op, edit, raised.occurrence)
