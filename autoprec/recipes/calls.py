"""A kind of call that a script makes of a model. A recipe reduces only the kinds that it lists."""

from autoprec.core.records import Record


class Call(Record):
    module: str
    """As in `keep_fp32`."""
    training: bool
    gradients: bool
    line: str
    """A digest of the calling code, which stays the same when other lines are edited."""
