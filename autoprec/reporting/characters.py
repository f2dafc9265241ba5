"""Characters that a document cannot carry, spelt out."""

import re

# What XML 1.0 forbids, the other control characters, and those that reverse the text after them.
_UNFIT = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def visible(text: str) -> str:
    """The text, with each such character as its Python escape."""
    return _UNFIT.sub(lambda match: ascii(match[0])[1:-1], text)
