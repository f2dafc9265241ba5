"""Walking plain lists, tuples and dicts, such as an op's or a module's arguments.

This is fast enough for every op, and torch.compile traces it. A user's batch can be of any type,
and takes `batches.map_tensors`.
"""

from collections.abc import Callable, Iterator
from typing import Any


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """A subclass, such as a named tuple, is a leaf: there is no one way to rebuild it."""
    if type(value) in (list, tuple):
        return type(value)([map_leaves(change, item) for item in value])
    if type(value) is dict:
        return {key: map_leaves(change, item) for key, item in value.items()}
    return change(value)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value
