"""The lines that a real run prints."""

import sys

from autoprec.core.wording import inert
from autoprec.recipes.recipe import Recipe


def tell(news: str) -> None:
    print(f"autoprec: {inert(news)}", file=sys.stderr, flush=True)


def what_changes(before: Recipe, after: Recipe | None) -> str:
    if after is None:
        return "from here on, training runs as it is written"
    if names := [name for name in after.keep_fp32 if name not in before.keep_fp32]:
        return f"from here on, {', '.join(map(repr, names))} stay{'s' * (len(names) == 1)} in fp32"
    if after.precision != before.precision:
        return f"from here on, training is in {after.precision}"
    return f"from here on, with {', '.join(map(after.describe, after.differences(before)))}"
