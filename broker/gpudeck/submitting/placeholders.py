"""Fills an array member's values into `{key}` placeholders, in plain text and in shell lines.

In a shell line each value must stay data. The right way to write one depends on where its
placeholder stands, so the line is scanned once for its quotes, substitutions and here-documents.
Where shells disagree about quoting, or evaluate text a second time, only values that need no
quoting are accepted.

A shell parser from a library does not fit here: `{key}` is not shell syntax, and one that failed on
a construct would have to refuse the whole line, even for values like `0.1`.
"""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}]+)\}")
"""`${name}` belongs to the shell, so it never matches."""

NAMED_PLACEHOLDER = re.compile(r"(?<![$%@\\])\{([^\W\d]\w*)(?::raw)?\}")
"""What a user most likely meant as a placeholder, for finding those that have no values."""

RAW_SUFFIX = ":raw"


def key_of(name: str, keys: Container[str]) -> str | None:
    """Return the key that `{name}` stands for, or None if the braces are ordinary text."""
    return next((key for key in (name, name.removesuffix(RAW_SUFFIX)) if key in keys), None)


def keys_in(text: str, keys: Container[str]) -> set[str]:
    """Return the `keys` for which the text has a placeholder."""
    if "{" not in text:  # far quicker than the pattern, and true of most of an environment
        return set()
    return {key for name in PLACEHOLDER.findall(text) if (key := key_of(name, keys))}


def fill_text(text: str, values: Mapping[str, str]) -> str:
    """Replace the placeholders in one pass, so that braces in a value are left alone."""

    def replace(match: re.Match[str]) -> str:
        key = key_of(match[1], values)
        return values[key] if key else match[0]

    return PLACEHOLDER.sub(replace, text) if "{" in text else text


class Context(Enum):
    """Where a placeholder stands. Each member's value names the place for a message."""

    RAW = "as shell code"
    UNQUOTED = "outside quotes"
    BEFORE_REDIRECT = "before < or >"
    SINGLE_QUOTES = "in single quotes"
    DOUBLE_QUOTES = "in double quotes"
    HEREDOC = "in a here-document"
    QUOTED_HEREDOC = "in a here-document with a quoted end marker"
    ARITHMETIC = "in shell arithmetic"
    UNCERTAIN = "in or after shell syntax whose quoting differs between shells"
    BACKTICKS = "between backticks"
    EXPANSION = "inside ${...}, $'...' or an array subscript"


_SIMPLE_ONLY = (Context.UNCERTAIN, Context.BACKTICKS, Context.EXPANSION)
_SIMPLE_VALUE = re.compile(r"[\w@%+=:,./-]+")
_NUMBER = re.compile(r"[-+]?[0-9]+")
# Stricter than a simple value: "a,b" and "1..3" expand in braces, and "a=b" can be an assignment.
_NEEDS_NO_QUOTES = re.compile(r"(?!.*\.\.)[\w@%+:./-]+", re.ASCII)
_RESERVED_WORD = re.compile(
    r"case|coproc|do|done|elif|else|esac|fi|for|function|if|in|select|then|time|until|while"
)
_VARIABLE = re.compile(r"\$([A-Za-z_]\w*|\$)", re.ASCII)
_SUBSCRIPT = re.compile(r"\w{0,256}\[[^\]\n]{0,256}\]\+?=")
_CASE = re.compile(r"case\s")
_HEREDOC_START = re.compile(
    r"""<<(-?)[ \t]*(?:(\\?)([\w.-]{1,64})|(['"])([\w. -]{1,64})\4)(?=[\s;&|<>)])"""
)
_WORD_BREAKS = " \t\n;&|()<>"
_DEEPEST_NESTING = 40


@dataclass(frozen=True)
class Slot:
    """One placeholder of a shell line."""

    key: str
    context: Context
    end_markers: frozenset[str] | None = None
    """In a here-document: the values that could turn this line into the document's end."""

    def objection(self, value: str) -> str | None:
        """Say why the value cannot be written here safely, or return None if it can."""
        if self.context is Context.RAW:
            return None
        if self.context is Context.ARITHMETIC and not _NUMBER.fullmatch(value):
            return "is not a whole number"
        if self.context in _SIMPLE_ONLY and not _SIMPLE_VALUE.fullmatch(value):
            return "cannot be quoted there"
        if self.end_markers is not None:
            if "\n" in value or value.startswith("\t"):
                return "has a line break or begins with a tab"
            if value in self.end_markers:
                return "could end the document"
        return None

    def write(self, value: str) -> str:
        """Return the shell text that means the value at this place."""
        match self.context:
            case Context.UNQUOTED if _needs_no_quotes(value):
                return value
            case Context.UNQUOTED | Context.BEFORE_REDIRECT:
                return "'" + value.replace("'", r"'\''") + "'"
            case Context.SINGLE_QUOTES:
                return value.replace("'", r"'\''")
            case Context.DOUBLE_QUOTES:
                return re.sub(r'[\\$`"]', r"\\\g<0>", value)
            case Context.HEREDOC:
                return re.sub(r"[\\$`]", r"\\\g<0>", value)
        return value


def _needs_no_quotes(value: str) -> bool:
    return bool(_NEEDS_NO_QUOTES.fullmatch(value)) and not _RESERVED_WORD.fullmatch(value)


Part = str | Slot


@dataclass(frozen=True)
class ShellTemplate:
    """A shell line, as its fixed text and its placeholders in order."""

    parts: tuple[Part, ...]

    @property
    def slots(self) -> list[Slot]:
        return [part for part in self.parts if isinstance(part, Slot)]

    def fill(self, values: Mapping[str, str]) -> str:
        """Return the line for values to which no slot has an objection."""
        return "".join(
            part if isinstance(part, str) else part.write(values[part.key]) for part in self.parts
        )


@lru_cache(maxsize=256)
def parse_template(line: str, keys: frozenset[str]) -> ShellTemplate:
    """Find the placeholders of a shell line, and the context of each."""
    # A line that is only a placeholder has no other command: its values are the commands.
    whole = PLACEHOLDER.fullmatch(line.strip())
    if whole and (key := key_of(whole[1], keys)):
        return ShellTemplate((Slot(key, Context.RAW),))
    scanner = _Scanner(line, keys)
    scanner.commands()
    return ShellTemplate(tuple(scanner.finish()))


class _Heredoc(NamedTuple):
    """A here-document whose text begins on the next line."""

    marker: str
    is_quoted: bool
    strips_tabs: bool


class _Scanner:
    """Walks a line once. Each method consumes one construct, up to and including its end."""

    def __init__(self, text: str, keys: frozenset[str], depth: int = 0) -> None:
        self._text, self._keys, self._depth = text, keys, depth
        self._at = 0
        self._copied = 0
        """How much of the text is in `_parts` already."""
        self._parts: list[Part] = []
        self._outer: Context | None = None
        """The enclosing construct that limits the values of every placeholder inside it."""
        self._is_uncertain = False
        """Once set, the scanner no longer knows which quotes are open."""

    def finish(self) -> list[Part]:
        return [*self._parts, self._text[self._copied :]]

    def commands(self, *, nested: bool = False) -> None:
        """Scan shell code: the whole line, or the inside of `$(...)` if `nested`."""
        open_parens, starts_word = 0, True
        heredocs: list[_Heredoc] = []
        while self._at < len(self._text):
            char = self._text[self._at]
            if self._take("\\\n") or (starts_word and self._comment()):
                continue
            if self._take("<<<"):
                starts_word = True
            elif self._sees("<<"):
                heredocs += self._heredoc_start()
            elif self._take("(("):
                self._arithmetic()
                starts_word = True
            elif self._take("<(") or self._take(">("):
                self._substitution()
                starts_word = False
            elif char in _WORD_BREAKS:
                self._at += 1
                starts_word = True
                open_parens += (char == "(") - (char == ")")
                if nested and open_parens < 0:
                    self._is_uncertain |= bool(heredocs)
                    return
                if char == "\n":
                    self._heredoc_bodies(heredocs, nested)
            else:
                # The ")" of a case pattern would be taken for the end of the substitution.
                self._is_uncertain |= nested and starts_word and self._sees_case()
                self._word_part(starts_word)
                starts_word = False

    def _word_part(self, starts_word: bool) -> None:
        if starts_word and (subscript := _SUBSCRIPT.match(self._text, self._at)):
            self._is_uncertain |= any(char in subscript[0] for char in "'\"`\\(")
            while self._at < subscript.end():
                self._step(Context.EXPANSION)
        elif self._take("'"):
            while self._at < len(self._text) and not self._take("'"):
                self._step(Context.SINGLE_QUOTES)
        elif self._take("$'"):
            self._until("'", Context.EXPANSION)
        elif self._take('"'):
            self._double_quotes()
        elif not self._expansion():
            self._escape_or_step(Context.UNQUOTED)

    def _double_quotes(self) -> None:
        while self._at < len(self._text) and not self._take('"'):
            self._expanding_text(Context.DOUBLE_QUOTES)

    def _expanding_text(self, context: Context) -> None:
        """Consume one item of text in which only `$`, backticks and backslashes are special."""
        if self._sees("\\") and self._placeholder_at(self._at + 1):
            # This backslash is ordinary text, and must not escape the value's first character.
            self._rewrite(self._at + 1, "\\\\")
        elif not self._expansion():
            self._escape_or_step(context)

    def _expansion(self) -> bool:
        """Consume what a `$` or a backtick begins here. Return whether there was any."""
        if self._take("`"):
            self._until("`", Context.BACKTICKS)
        elif self._take("$(("):
            self._arithmetic()
        elif self._take("$("):
            self._substitution()
        elif self._take("${"):
            self._enclosed("{", "}", Context.EXPANSION)
        elif self._take("$[") or self._take("$\\\n"):
            self._is_uncertain = True
        elif variable := _VARIABLE.match(self._text, self._at):
            if self._placeholder_at(variable.end()):
                # Without braces, the value would become part of the variable's name.
                self._rewrite(variable.end(), f"${{{variable[1]}}}")
            self._at = variable.end()
        else:
            return False
        return True

    def _substitution(self) -> None:
        if self._descend():
            self.commands(nested=True)
            self._depth -= 1

    def _arithmetic(self) -> None:
        self._enclosed("(", ")", Context.ARITHMETIC)
        # With one closing parenthesis it was a subshell in a subshell after all.
        self._is_uncertain |= not self._take(")")

    def _enclosed(self, opening: str, closing: str, context: Context) -> None:
        """Consume `${...}` or arithmetic, and limit the values of all placeholders in it."""
        if not self._descend():
            return
        outer, self._outer = self._outer, self._outer or context
        level = 1
        while level and self._at < len(self._text):
            char = self._text[self._at]
            if self._take('"'):
                self._double_quotes()
            elif not self._expansion():
                if not self._placeholder_at(self._at):
                    # Shells disagree on whether a single quote or a nested "{" counts here.
                    self._is_uncertain |= char in "'{"
                    level += (char == opening) - (char == closing)
                self._escape_or_step(context)
        self._outer = outer
        self._depth -= 1

    def _until(self, closing: str, context: Context) -> None:
        """Consume backticks or `$'...'`, which end at the first unescaped closing character."""
        while self._at < len(self._text) and not self._take(closing):
            # A shell without $'...' ends the quotes at this escaped one.
            self._is_uncertain |= closing == "'" and self._sees("\\'")
            self._escape_or_step(context)

    def _heredoc_start(self) -> list[_Heredoc]:
        start = _HEREDOC_START.match(self._text, self._at)
        if not start:
            self._at += 2
            self._is_uncertain = True
            return []
        self._at = start.end()
        dash, backslash, word, quote, quoted_word = start.groups()
        return [_Heredoc(word or quoted_word, bool(backslash or quote), bool(dash))]

    def _heredoc_bodies(self, pending: list[_Heredoc], nested: bool) -> None:
        while pending:
            # Inside $(...), bash and sh end a here-document by different rules.
            self._is_uncertain |= nested
            self._heredoc_body(pending.pop(0))

    def _heredoc_body(self, heredoc: _Heredoc) -> None:
        indent = r"\t*" if heredoc.strips_tabs else ""
        last_line = re.compile(rf"^{indent}{re.escape(heredoc.marker)}$\n?", re.MULTILINE)
        end = last_line.search(self._text, self._at)
        body_end = end.start() if end else len(self._text)
        body = _Scanner(self._text[self._at : body_end], self._keys, self._depth)
        # A final backslash joins the end marker to the line above it.
        is_joined = not heredoc.is_quoted and body._text.endswith("\\\n")
        body._is_uncertain = self._is_uncertain or is_joined
        body._outer = self._outer
        while body._at < len(body._text):
            if heredoc.is_quoted:
                body._step(Context.QUOTED_HEREDOC)
            else:
                body._expanding_text(Context.HEREDOC)
        self._rewrite(body_end, *_guard_end_marker(body.finish(), heredoc.marker))
        self._at = end.end() if end else body_end
        self._is_uncertain |= is_joined

    def _escape_or_step(self, context: Context) -> None:
        if self._sees("\\"):
            self._at += 2
        else:
            self._step(context)

    def _step(self, context: Context) -> None:
        """Consume a placeholder if one begins here, and otherwise one character."""
        found = self._placeholder_at(self._at)
        if not found:
            self._at += 1
            return
        key, is_raw, end = found
        if is_raw:
            context = Context.RAW
        elif self._outer or self._is_uncertain:
            context = self._outer or Context.UNCERTAIN
        elif context is Context.UNQUOTED and self._text.startswith(("<", ">"), end):
            # Unquoted, the 2 of `echo 2>file` would name a file descriptor.
            context = Context.BEFORE_REDIRECT
        self._rewrite(end, Slot(key, context))

    def _placeholder_at(self, position: int) -> tuple[str, bool, int] | None:
        """Return the key, the raw flag and the end of a placeholder at the position."""
        match = PLACEHOLDER.match(self._text, position)
        key = key_of(match[1], self._keys) if match else None
        return (key, key != match[1], match.end()) if match and key else None

    def _rewrite(self, end: int, *parts: Part) -> None:
        """Put the parts in place of the text from here to `end`."""
        self._parts += [self._text[self._copied : self._at], *parts]
        self._at = self._copied = end

    def _descend(self) -> bool:
        """Enter a nested construct, unless the line is nested too deeply to follow."""
        if self._depth >= _DEEPEST_NESTING:
            self._is_uncertain = True
            return False
        self._depth += 1
        return True

    def _comment(self) -> bool:
        """Consume a comment, if one begins here, and leave its placeholders alone."""
        if not self._sees("#"):
            return False
        end = self._text.find("\n", self._at)
        self._at = len(self._text) if end < 0 else end
        return True

    def _sees_case(self) -> bool:
        return bool(_CASE.match(self._text, self._at))

    def _sees(self, text: str) -> bool:
        return self._text.startswith(text, self._at)

    def _take(self, text: str) -> bool:
        found = self._sees(text)
        self._at += len(text) * found
        return found


def _guard_end_marker(body: list[Part], marker: str) -> list[Part]:
    """Tell each slot of a here-document which values could make its line the end marker."""
    lines: list[list[Part]] = [[]]
    for part in body:
        if isinstance(part, Slot):
            lines[-1].append(part)
            continue
        *complete, rest = part.split("\n")
        for text in complete:
            lines[-1] += [text, "\n"]
            lines.append([])
        lines[-1].append(rest)
    guarded: list[Part] = []
    for line in lines:
        values = _completions(line, marker)
        guarded += [p if isinstance(p, str) else replace(p, end_markers=values) for p in line]
    return guarded


def _completions(line: list[Part], marker: str) -> frozenset[str]:
    """Return the values with which a slot of this line could help to spell the marker."""
    texts = [part.strip("\t\n\\") for part in line if isinstance(part, str)]
    slot_count = len(line) - len(texts)
    if not slot_count or not all(text in marker for text in texts):
        return frozenset()
    if slot_count == 1 and not any(texts):
        return frozenset({marker})
    return _substrings(marker)


@lru_cache(maxsize=16)
def _substrings(text: str) -> frozenset[str]:
    return frozenset(text[start:end] for end in range(len(text) + 1) for start in range(end + 1))
