"""Converts between a command as one line of text and as an argument list."""

import re
import shlex
from collections.abc import Sequence

from gpudeck.errors import BadValue

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
# {i} and {key} are an array's placeholders; only {a,b} and {1..9} are the shell's.
# {key:raw} asks for its value to be read as shell code.
_SYNTAX = re.compile(
    r"[|&;<>()$`*?\[\n]|(?:^|[\s=])~|(?:^|\s)#|\{[^{}\s]*(?:,|\.\.)[^{}\s]*\}|\{\w+:raw\}"
)
_SHELLS = frozenset({"ash", "bash", "dash", "ksh", "sh", "zsh"})
_SHELL_OPTION_WITH_VALUE = re.compile(r"[-+][A-Za-z]*[oO]|--rcfile|--init-file")
_MOST_SHELL_OPTIONS = 32
_LONGEST_LINE_SPLIT = 16384
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*\+?=", re.ASCII)
_SHELL_WORDS = re.compile(
    r"[.:!{]|alias|case|cd|command|coproc|do|done|elif|else|esac|eval|exec|exit|export|fi|for"
    r"|function|if|in|select|set|source|then|time|trap|type|ulimit|umask|unset|until|while"
)
_PLAIN = re.compile(r"(?:[\w@%+:,./-]|(?<=.)=|\{\w+\})+")
_ESCAPES = {"\n": r"\n", "\t": r"\t", "\r": r"\r", "\\": "\\\\", "'": r"\'"}


def needs_shell(line: str) -> bool:
    """Tell whether a line has pipes, redirects, variables, globs or other shell syntax."""
    line = line.strip()
    bare = _QUOTED.sub(lambda quoted: "$" if _expands(quoted[0]) else "\0", line)
    first = bare.split(maxsplit=1)[0] if bare else ""
    return bool(_SYNTAX.search(bare) or _means_more_first(first))


def shell_command(line: str, in_container: bool = False) -> list[str]:
    """Wrap a line in a shell. People type bash, but an image may have only sh."""
    return ["sh" if in_container else "bash", "-c", line]


def shell_line_index(cmd: Sequence[str]) -> int | None:
    """Return the place of the argument that a shell runs as code, as in `bash -lc LINE`.

    The shell may follow a launcher, as in `env A=1 sh -c LINE`.
    """
    for start, program in enumerate(cmd):
        if program.rpartition("/")[2] not in _SHELLS:
            continue
        place, has_c = start + 1, False
        while place < min(len(cmd), start + _MOST_SHELL_OPTIONS) and _is_option(cmd[place]):
            has_c = has_c or (not cmd[place].startswith("--") and "c" in cmd[place])
            place += 2 if _SHELL_OPTION_WITH_VALUE.fullmatch(cmd[place]) else 1
        if has_c and place < len(cmd):
            return place
    return None


def command_words(cmd: Sequence[str]) -> list[str]:
    """Return a command's words, with a shell line split into its own. Good enough for warnings."""
    place = shell_line_index(cmd)
    if place is None:
        return list(cmd)
    line = cmd[place][:_LONGEST_LINE_SPLIT].replace("\\\n", " ")
    lexer = shlex.shlex(line, posix=True, punctuation_chars=";&|")
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError:
        words = line.split()
    return [*cmd[:place], *words, *cmd[place + 1 :]]


def parse_command(line: str, in_container: bool = False) -> list[str]:
    """Turn a typed line into arguments, through a shell only if the line needs one."""
    return shell_command(line.strip(), in_container) if needs_shell(line) else split_words(line)


def split_words(line: str) -> list[str]:
    """Split a line at its spaces, honouring quotes."""
    try:
        return shlex.split(line)
    except ValueError:
        raise BadValue("a quote is not closed, or a backslash ends the line") from None


def show_command(cmd: Sequence[str]) -> str:
    """Write a command as one printable line that a shell reads back as the same arguments."""
    words = [quote(word) for word in cmd]
    if words and words[0] == cmd[0] and _means_more_first(cmd[0]):
        words[0] = f"'{cmd[0]}'"
    return " ".join(words)


def typed_command(cmd: Sequence[str]) -> str:
    """Return the line that a user would type into the form to get this command."""
    line = cmd[-1]
    if list(cmd) == shell_command(line.strip()) and line.isprintable() and needs_shell(line):
        return line
    return show_command(cmd)


def quote(word: str) -> str:
    """Quote one word for a shell in the most readable way."""
    if not word.isprintable():
        return "$'" + "".join(map(_escape, word)) + "'"
    if _PLAIN.fullmatch(word):
        return word
    if "'" in word and not re.search(r'["$`\\!]', word):
        return f'"{word}"'
    return "'" + word.replace("'", r"'\''") + "'"


def _is_option(word: str) -> bool:
    return bool(re.fullmatch(r"[-+][-\w]*", word))


def _expands(quoted: str) -> bool:
    return quoted == "\\\n" or (quoted[0] == '"' and any(sign in quoted for sign in "$`\n"))


def _means_more_first(word: str) -> bool:
    return bool(_ASSIGNMENT.match(word) or _SHELL_WORDS.fullmatch(word))


def _escape(character: str) -> str:
    if character in _ESCAPES or character.isprintable():
        return _ESCAPES.get(character, character)
    return "".join(f"\\{byte:03o}" for byte in character.encode(errors="surrogatepass"))
