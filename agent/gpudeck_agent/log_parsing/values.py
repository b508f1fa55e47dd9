"""Finds the named numbers in one line of output, and tells training from validation.

The rule is the same for `loss=0.5`, `loss: 0.5`, printed dicts, JSON and a progress bar's postfix:
a number is named by the words just before it. Without `=` or `:`, as in `loss 0.5`, the name must
be a well-known one.
"""

import re
from functools import lru_cache
from math import isfinite
from typing import NamedTuple

from gpudeck import limits
from gpudeck.metric_names import (
    SUMMARY_WORDS,
    TRAINING_WORDS,
    VALIDATION_WORDS,
    is_loss,
    is_result,
    word_set,
    words_in,
)

EXPLICIT_METRIC = "GPUDECK_METRIC"
NUMBER = (
    r"[-+]?(?:(?:\d{1,3}(?:,\d{3}){1,5}(?!\d)|\d{1,20})(?:\.\d{0,30})?|\.\d{1,30})"
    r"(?:[eE][-+]?\d{1,3})?|[-+]?(?i:nan|inf(?:inity)?)"
)

_VALUE = re.compile(
    r"(?P<mark>['\"]? {0,24}[:=][ \t]{0,24}['\"\[]?|(?<=[\w)]) {1,12})"
    r"(?:(?:\w{1,11}\.)?(?:[tT]ensor|float\d\d|\w{0,6}[aA]rray)\(\[?)?"
    rf"(?>(?P<number>{NUMBER}))(?!%(?:\|| [━─╸]| \d+/))"  # not the percentage of a bar
    r"(?:%|[a-zA-Z]{1,3}(?:/s)?|/s)?(?![\w/]|[:.\-]\d)"
)
_EXPLICIT_PAIR = re.compile(rf"(?<!\S)([^\s=]+)=({NUMBER}),?(?!\S)")
# Up to four words, and a unit in brackets. The text is reversed, so as to match from its end.
_REVERSED_NAME = re.compile(r"(?:\)[\w/%]{1,8}\( ?)?([\w@./\-]+(?: [\w@./\-]+){0,3})")
_PHASE_LABEL = re.compile(
    r"(?<![\w/.\-])(?:(train(?:ing)?)|(val(?:id(?:at(?:ion|ing|e))?)?|eval(?:uat(?:ion|ing|e))?"
    r"|inference|predicting)|(test(?:ing)?))(?![\w/\-=]|\.\w)",
    re.IGNORECASE,
)
_NOT_NUMBER = re.compile(r"[:=] ?(?:True|False|None|true|false|null)\b")
_CALL = re.compile(r"\w\((?:\w+=|\d+, )|Namespace\(|(?:^| )--[a-z][\w.\-]+[ =]")


_BARE_NAMES = word_set("lr mfu gnorm norm")
_COUNTERS = word_set("epoch epochs step steps iter iters iteration iterations batch update updates")
_NOT_METRICS = word_set(
    "wandb rank pid seed eta port line v_num date datetime elapsed remaining cuda"
)
_FILLER = word_set(
    "info debug warning root the a an is was of at with and for in on to done finished completed"
    " complete ms s sec gb mb mib gib set"
)
_PHASE_FREE = word_set("lr rate time mem memory")


class Value(NamedTuple):
    """One named number. None stands for NaN or an infinity."""

    name: str
    value: float | None


def parse_explicit(text: str) -> tuple[list[Value], float | None]:
    """Return the values and the step of a GPUDECK_METRIC line."""
    values = []
    step = None
    for name, digits in _EXPLICIT_PAIR.findall(text.partition(EXPLICIT_METRIC)[2]):
        number = to_number(digits)
        if name == "step":
            step = number if number is not None and 0 <= number <= limits.LARGEST_ID else None
        elif len(name) <= limits.METRIC_NAME_CHARS and name.isprintable():
            values.append(Value(name, number))
    return values, step


def parse_values(text: str, phase: str = "") -> list[Value]:
    """Return the named numbers in a line, in order.

    After a word such as "Validation" or "Test", names get the prefix `val_` or `test_`. `phase` is
    the prefix that holds until the line has such a word.
    """
    values: list[Value] = []
    start = 0
    for match in _VALUE.finditer(text):
        before = text[start : match.start()]
        mark = match["mark"]
        name = _name_before(before[-80:], "=" if "=" in mark else ":" if ":" in mark else "")
        if name:
            start = match.end()
            label = phase_label(before)
            phase = phase if label is None else label
            if values and name.lower() in VALIDATION_WORDS and is_loss(values[-1].name):
                name += "_loss"  # as in "loss train: 1.6, val: 1.7"
            values.append(Value(_with_phase(name, phase), to_number(match["number"])))
    return values


def phase_label(text: str) -> str | None:
    """Return the prefix for the last phase that a text names: "" for training, or None if none."""
    labels = _PHASE_LABEL.findall(text)
    if not labels:
        return None
    training, validation, _ = labels[-1]
    return "" if training else "val_" if validation else "test_"


def leading_phase(text: str) -> str | None:
    """Return the prefix for the first phase that a text names, in the form of `phase_label`."""
    match = _PHASE_LABEL.search(text)
    return phase_label(match[0]) if match else None


def looks_like_settings(text: str) -> bool:
    """Return whether a line prints options, a command or a model's layer rather than results."""
    return len(_NOT_NUMBER.findall(text)) > 2 or bool(_CALL.search(text))


def to_number(digits: str) -> float | None:
    """Parse what `NUMBER` matched. NaN and the infinities give None."""
    number = float(digits.replace(",", ""))
    return number if isfinite(number) else None


@lru_cache(maxsize=4096)
def _name_before(text: str, mark: str) -> str | None:
    """Return the name with which a text ends, if a metric can have that name."""
    match = _REVERSED_NAME.match(text[::-1])
    words = match[1][::-1].split() if match else []
    if not words or not words[-1][0].isalpha():
        return None
    kept = [words.pop()]
    # `loss=1` is a name by itself, while `lm loss: 1` and `grad norm: 1` are written as prose.
    while words and len(kept) < 3 and words[-1].lower() not in _FILLER and words[-1].isalpha():
        is_qualifier = words[-1].lower() in TRAINING_WORDS | VALIDATION_WORDS | SUMMARY_WORDS | {
            "avg",
            "grad",
        }
        if not (is_qualifier or mark == ":") or "/" in kept[0]:
            break
        kept.insert(0, words.pop())
    name = "_".join(kept)
    last = kept[-1].lower()
    if not mark and last not in _BARE_NAMES and not is_result(kept[-1]):
        return None
    is_counter = re.split(r"[_/.]", last)[-1] in _COUNTERS and not is_result(name)
    if is_counter or last in _NOT_METRICS or last.endswith((".py", ".cpp", ".cc", "timesteps")):
        return None
    return name if len(name) <= limits.METRIC_NAME_CHARS - len("test_") else None


def _with_phase(name: str, phase: str) -> str:
    if phase and not words_in(name) & (TRAINING_WORDS | VALIDATION_WORDS | _PHASE_FREE):
        return phase + name
    return name
