"""Recognises the counts of progress in one line of output."""

import re
from dataclasses import dataclass

EXPLICIT = "GPUDECK_PROGRESS"
BAR, PERCENT = "tqdm", "percent"
ROUNDS = ("epoch", "fold", "trial", "round")
"""Loops that are numbered as they begin, and hold other loops."""

_UP = "\x1b[A"
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08")
_REAL = r"\d{1,15}(?:\.\d{1,20})?"
_SCALED = rf"{_REAL}[kMGT]?"
_WHOLE = r"\d{1,3}(?:,\d{3}){1,4}|\d{1,15}"
_EXPLICIT = re.compile(
    rf"{EXPLICIT}[ :=]+({_REAL}(?:e-\d\d?)?|\.\d{{1,20}})(?: ?/ ?({_REAL})| ?(%))?(?!\S)"
)
_BAR = re.compile(
    rf"\d%(?:\|[^|]{{0,400}}\|)? *({_SCALED})/({_SCALED}) \[([\d:]{{5,12}})<([\d:]{{5,12}}|\?)"
)
_COUNTER = re.compile(
    rf"(?<![a-z])({'|'.join(ROUNDS)}|step|iter|iteration|batch|update|episode|frame|sample|item"
    rf"|file|chunk|progress|processed|processing|completed|done)s?[ :=#\[(]{{1,12}}"
    rf"({_WHOLE}) {{0,8}}(?:/|of) {{0,8}}({_WHOLE})(?![\d/]|\.\d)",
    re.IGNORECASE,
)
# The lines of Keras, Ninja and CTest start with the count.
_LEADING_COUNTER = re.compile(
    r" *(?:\[ *(?=[\d/]+\]))?(\d{1,15})/(\d{1,15})(?:\] | \[[=>.]| ━| Test +#)"
)
_SHARE = r"(?<![\d.])(\d{1,3}(?:\.\d{1,20})?) ?%"
_PERCENTS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"\b(?:progress|completed?|done|finished|process(?:ed|ing)|training|rendering|running"
        rf"|working)[ :=.(\[]{{1,8}}{_SHARE}(?! *(?:acc|top|err|corr|util|cpu|gpu|mem|of (?!the)))",
        rf"{_SHARE} *(?:complete|done|finished|processed)",
        rf"(?:[━█╸]|[#=>.\- ]{{4}}[\]|]) {{0,4}}{_SHARE}",
        rf"{_SHARE} ?[|\[][█▏▎▍▌▋▊▉#=> ]{{2}}",
        rf"\[ *{_SHARE}\]",
        rf"^ *{_SHARE} *$",
    )
]
_CHORE = re.compile(
    r"(?<![a-z])(?:(?:down|up)?load(?:ing)?|fetching|resolving|unpacking|extracting data|scanning"
    r"|caching|tokeniz\w+|sanity check\w*|warm(?:ing)?[ -]?up|generating \w+ split)(?![a-z])"
    r"|^(?:map|filter)\b",
    re.IGNORECASE,
)
_BYTE_RATE = re.compile(r"[\d?][kMG]?i?B/s")
_RESULT = re.compile(r"loss|acc|done|complete|finish|took|\d\.\d", re.IGNORECASE)
_SETTING = re.compile(r"\b(?:lr|learning.rate)\W+[\d.e-]+", re.IGNORECASE)
_INSIDE_ROUND = re.compile(r"step|batch|iter|\d%\|", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Count:
    source: str
    number: float
    total: float
    under_way: bool = False
    """The number names the round that has begun, not the last that ended."""
    depth: int = 0
    label: str = ""
    elapsed_s: float | None = None
    printed_left_s: float | None = None


def counts_in(line: str) -> list[Count]:
    """The outer loop comes first."""
    if not ("/" in line or "%" in line or " of " in line or EXPLICIT in line):
        return []
    text = _ESCAPE.sub("", line)
    found = _explicit(text) if EXPLICIT in text else _implicit(text, line.count(_UP))
    return [count for count in found if count.total > 0 and count.number <= count.total]


def wiped_depth(line: str) -> int | None:
    """The depth of the bar that this line of blanks wipes, which is how tqdm takes one away."""
    blanks = line.replace(_UP, "")
    return line.count(_UP) if len(blanks) >= 20 and blanks.isspace() else None


def _explicit(text: str) -> list[Count]:
    if not (match := _EXPLICIT.search(text)):
        return []
    total = 100 if match[3] else float(match[2] or 1)
    return [Count(EXPLICIT, float(match[1]) / total, 1)] if total else []


def _implicit(text: str, depth: int) -> list[Count]:
    if bar := _BAR.search(text):
        label = text[: bar.start()]
        if _CHORE.search(label) or _BYTE_RATE.search(text, bar.end()):
            return []
        rounds = [count for count in _counters(text) if count.source in ROUNDS]
        return [*rounds, _bar(bar, label, depth)]
    counts = _counters(text)
    if all(count.source in ROUNDS for count in counts):
        counts += _percent(text)
    is_chore = counts and counts[0].source not in ROUNDS and _CHORE.search(text)
    return [] if is_chore else counts


def _bar(match: re.Match[str], label: str, depth: int) -> Count:
    return Count(
        BAR,
        _scaled(match[1]),
        _scaled(match[2]),
        depth=depth,
        label="".join(filter(str.isalpha, label)),
        elapsed_s=_seconds(match[3]),
        printed_left_s=None if match[4] == "?" else _seconds(match[4]),
    )


def _counters(text: str) -> list[Count]:
    if match := _LEADING_COUNTER.match(text):
        return [Count("step", float(match[1]), float(match[2]))]
    return [_counter(match, text) for match in _COUNTER.finditer(text)]


def _counter(match: re.Match[str], text: str) -> Count:
    word = match[1].lower()
    number, total = (float(digits.replace(",", "")) for digits in (match[2], match[3]))
    if word not in ROUNDS:
        return Count("step", number, total, label=word)
    rest = _SETTING.sub("", text[match.end() :])
    has_ended = _RESULT.search(rest) or re.search(r"(?i)finished|completed", text[: match.start()])
    is_inside = _INSIDE_ROUND.search(text) or _percent(rest)
    return Count(word, number, total, under_way=bool(is_inside or not has_ended))


def _percent(text: str) -> list[Count]:
    matches = (pattern.search(text) for pattern in _PERCENTS) if "%" in text else ()
    return next(([Count(PERCENT, float(match[1]), 100)] for match in matches if match), [])


def _scaled(text: str) -> float:
    power = "kMGT".find(text[-1]) + 1
    return float(text.rstrip("kMGT")) * 1000.0**power


def _seconds(clock: str) -> float:
    parts = reversed(clock.split(":"))
    return sum(int(part or 0) * 60.0**place for place, part in enumerate(parts))
