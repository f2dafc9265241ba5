"""A script's own metrics: reading them from its text, and finding the one that a name means."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from autoprec.core.records import Record

_MOST_WORDS = 4
_FILLERS = ("is", "was", "of", "at")
_NOISE = re.compile(r"\x1b\[[\d;]*[A-Za-z]|\btensor\(|\b(?:np|numpy)\.float\d+\(")
_SPLIT = re.compile(r"(?<![a-z])(?:train|val|test|eval|dev)[a-z]*", re.IGNORECASE)
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?![\d,])|\d+)"
_TOKEN = re.compile(
    rf"(?P<whole>\d+)\s?/\s?(?P<total>\d+)(?![\d.])"
    rf"|(?P<number>[-+]?(?:{_DIGITS}(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?|[-+]?\b(?:nan|inf)\b)"
    r"|(?P<word>[^\W\d](?:[\w@]|[-/.](?=\w))*)",
    re.IGNORECASE,
)
_HIGHER = re.compile(
    r"acc(uracy)?(@?\d+)?|f\d|f\d?score|bleu|sacrebleu|rouge\w*|meteor|au(ro|pr)?c|precision|recall"
    r"|pearson\w*|spearman\w*|matthews|correlation|m?iou|jaccard\w*|map(@?\d+)?|dice|psnr|ssim|r2"
    r"|exact|em|mrr(@\d+)?|ndcg(@\d+)?"
)
_LOWER = re.compile(r"loss|err(or)?|wer|cer|perplexity|ppl|r?mse|mae|mape|nll|fid|lpips")


class Reading(NamedTuple):
    name: str
    value: float
    resolution: float = 0.0
    """One unit in the last place that was printed."""


class Metric(Record):
    """As one run last reported it."""

    name: str
    higher_is_better: bool
    step: int
    value: float
    resolution: float = 0.0
    """The least by which it can change: a unit in its last digit, or one sample's worth."""
    span: float = 0.0
    """How far it has moved since it was first reported."""
    in_half: bool = False
    """The script evaluates under an autocast of its own."""

    def drop_from(self, value: float) -> float:
        """How much worse it is."""
        drop = value - self.value if self.higher_is_better else self.value - value
        return math.inf if math.isnan(drop) else drop


class MetricEvidence(Record):
    name: str
    higher_is_better: bool
    step: int
    value: float | None
    fp32_value: float


def readings_in(line: str) -> Iterator[Reading]:
    """Each number, by the words before it. In `val loss 1 acc 2`, the second is `val acc`."""
    words: list[str] = []
    prefix: list[str] = []
    for token in _TOKEN.finditer(_NOISE.sub(" ", line)):
        if token["word"]:
            words.append(token["word"])
            continue
        while words and words[-1].lower() in _FILLERS:
            words.pop()
        if words and (number := _number(token)):
            if len(parts := words_of(" ".join(words[-_MOST_WORDS:]))) > 1:
                prefix = _SPLIT.findall(" ".join(words[-_MOST_WORDS:]))[:1]
            yield Reading(" ".join(words[-_MOST_WORDS:] if parts[1:] else prefix + words), *number)
        words = []


def _number(token: re.Match[str]) -> tuple[float, float] | None:
    if token["total"]:
        total = float(token["total"])
        return (float(token["whole"]) / total, 1 / total) if total else None
    text = token["number"].lower().replace(",", "")
    digits, _, exponent = text.partition("e")
    places = len(digits.partition(".")[2])
    # A bare 0 or 1.0 is more likely exact than rounded to a whole unit.
    is_exact = digits.lstrip("+-") in ("0", "1", "0.0", "1.0", "nan", "inf")
    return float(text), 0.0 if is_exact else float(f"1e{int(exponent or 0) - places}")


def words_of(name: str) -> tuple[str, ...]:
    """`Val Acc`, `val_acc` and `val/acc` are one name."""
    return tuple(re.findall(r"(?:[^\W_]|@)+", name.casefold()))


def meant_by(wanted: str, names: Iterable[str]) -> list[str]:
    """The names that fit best. More than one means that it is ambiguous."""
    own = words_of(wanted)

    def contains(words: tuple[str, ...]) -> bool:
        rest = iter(words)
        return all(word in rest for word in own)

    fits: list[Callable[[tuple[str, ...]], bool]] = [
        lambda words: words == own,
        lambda words: words[-len(own) :] == own,
        lambda words: words[-1:] == own[-1:] and contains(words),
        contains,
    ]
    named = {name: words_of(name) for name in names}
    found = ([name for name, words in named.items() if fit(words)] for fit in fits)
    return next(filter(None, found), [])


def is_higher_better(name: str) -> bool | None:
    """By the field's usual names. None for any other, such as a count or a time."""
    words = words_of(name)
    if any(map(_LOWER.fullmatch, words)):
        return False
    return True if any(map(_HIGHER.fullmatch, words)) else None
