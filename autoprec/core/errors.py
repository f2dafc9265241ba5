"""Errors that the user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class AutoprecError(Exception):
    """Bad usage or input. The message names the cause; the command exits with status 2."""


class OutOfTime(Exception):
    """The budget is spent. The command exits with status 3."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A clause naming the known word nearest to a misspelt one, or nothing."""
    nearest = get_close_matches(word, list(known), n=1)
    return f" (did you mean '{nearest[0]}'?)" if nearest else ""
