"""Keeping passwords and tokens out of everything that autoprec stores or prints."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import count, pairwise

from autoprec.core.errors import AutoprecError

_PREFIX = "AUTOPREC_SECRET_"
_PLACEHOLDER = re.compile(rf"\$\{{({_PREFIX}\w+)\}}")
_MASK = "***"
_SHORTEST_IN_TEXT = 4

_SECRET_NAME = re.compile(
    r"(.* )?(\w*(password|passwd|passphrase)|pwd|secret|apikey|authorization|\w*token"
    r"|(db|user|login) pass|(api|access|secret|private|auth|license|account|app|client|subscription"
    r"|encryption|signing|wandb|comet|neptune|openai|anthropic|hf|aws) key)|pass|auth"
)
# A tokenizer's tokens, and counts of them.
_ORDINARY_TOKEN = re.compile(
    r"(.* )?(pad|padding|[bes]os|eo[dt]|unk|mask|sep|cls|start|end|stop|special|blank|class|image"
    r"|audio|video|placeholder|initializer|modifier|instance|prefix|suffix|prompt|per|next|first"
    r"|last|max|min|num|n|new|reg|register|sub) ?token"
)
_NO_SECRET = re.compile(r"|true|false|yes|no|none|null|[01]|\$\{?\w+\}?|\*+", re.IGNORECASE)
# With no dashes, it is a key as yacs takes them: `--opts WANDB.TOKEN value`.
_OPTION = re.compile(r"(?:--?|(?=[^\W_]+[._]))([A-Za-z][\w.-]*)")
_OPTION_IN_TEXT = re.compile(r"""(?<!\S)--([\w.-]+) +(?!-)["']?([^\s"']+)""")
_WHOLE_ASSIGNMENT = re.compile(r"([+\w.-]+)=(.*)", re.DOTALL)
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])([\w.-]+)(?:\s?=\s?|["']:\s*|(?<=uthorization):\s*)["']?"""
    r"""(?=(?:(?:Bearer|Basic) )?([^\s"'&,;)}]+))"""
)
_URL_PASSWORD = re.compile(r"(?<=\w)://[^/\s:@]*:([^\s/]+)@")
_TOKEN_SHAPE = re.compile(
    r"(?<![A-Za-z0-9])((?:hf|gh[pousr])_[A-Za-z0-9]{30,}|(?:github_pat|wandb_v1)_\w{30,}"
    r"|(?:sk|glpat|pypi|xox[abprs])-(?=[\w-]*[A-Za-z0-9]{20})[\w-]+|A[KS]IA[A-Z0-9]{16}"
    r"|AIza[\w-]{35}|dapi[0-9a-f]{32}|eyJ[\w-]{10,}\.eyJ[\w-]+\.[\w-]+"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=[?&]sig=)[^&\s]+|(?<=Signature=)[^&\s]+)"
)


def hidden(command: Sequence[str]) -> tuple[tuple[str, ...], dict[str, str]]:
    """The command with a variable in place of each secret, and the values of those variables."""
    words, values = [], dict[str, str]()
    for before, word in pairwise(("", *command)):
        pieces, position = [], 0
        for name, start, end in _in_word(before, word):
            stem = _PREFIX + "_".join(_words(name).upper().split()[-2:])
            names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
            free = (name for name in names if f"${{{name}}}" not in " ".join(command))
            variable = next(n for n in free if values.get(n, word[start:end]) == word[start:end])
            values[variable] = word[start:end]
            pieces += [word[position:start], f"${{{variable}}}"]
            position = end
        words.append("".join([*pieces, word[position:]]))
    return tuple(words), values


def revealed(command: Sequence[str]) -> tuple[str, ...]:
    names = dict.fromkeys(name for word in command for name in _PLACEHOLDER.findall(word))
    if missing := [name for name in names if not os.environ.get(name)]:
        raise AutoprecError(
            f"a secret of the command was not saved: set {' and '.join(missing)} to its value, "
            "or give the whole command after `--`"
        )
    return tuple(_PLACEHOLDER.sub(lambda found: os.environ[found[1]], word) for word in command)


def redacted(text: str, command: Sequence[str] = ()) -> str:
    """Without the secrets of that command, of this process and of its environment."""
    known = [*hidden([*sys.orig_argv, *command])[1].values()]
    known += [
        value
        for name, value in os.environ.items()
        if name.startswith(_PREFIX) or (name != "PWD" and _is_secret(name, value))
    ]
    for value in sorted(known, key=len, reverse=True):
        if len(value) >= _SHORTEST_IN_TEXT:
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(value)}(?![A-Za-z0-9])", _MASK, text)
    for _, start, end in reversed(list(_in_text(text))):
        text = text[:start] + _MASK + text[end:]
    return text


def _in_word(before: str, word: str) -> Iterator[tuple[str, int, int]]:
    option, assignment = _OPTION.fullmatch(before), _WHOLE_ASSIGNMENT.fullmatch(word)
    if option and not word.startswith("--") and _is_secret(option[1], word):
        yield option[1], 0, len(word)
    elif assignment and _is_secret(*assignment.groups()):
        yield assignment[1], *assignment.span(2)
    else:
        yield from _in_text(word)


def _in_text(text: str) -> Iterator[tuple[str, int, int]]:
    """Each secret's name and place, in order, and with none inside another."""
    found = [
        *(
            (one[1], *one.span(2))
            for one in (*_ASSIGNMENT.finditer(text), *_OPTION_IN_TEXT.finditer(text))
            if _is_secret(*one.groups())
        ),
        *(("password", *one.span(1)) for one in _URL_PASSWORD.finditer(text)),
        *(("token", *one.span(1)) for one in _TOKEN_SHAPE.finditer(text)),
    ]
    reached = 0
    for name, start, end in sorted(found, key=lambda one: (one[1], -one[2])):
        if start >= reached and not _NO_SECRET.fullmatch(text[start:end]):
            reached = end
            yield name, start, end


def _is_secret(name: str, value: str) -> bool:
    words = _words(name)
    is_count = words.endswith("token") and value.isdigit() and len(value) < 7
    is_ordinary = is_count or _ORDINARY_TOKEN.fullmatch(words) or _NO_SECRET.fullmatch(value)
    return bool(_SECRET_NAME.fullmatch(words)) and not is_ordinary


def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]?[a-z0-9]+|[A-Z0-9]+(?![a-z])", name)).lower()
