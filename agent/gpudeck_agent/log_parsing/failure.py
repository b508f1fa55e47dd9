"""Finds the line near the end of a failed job's output that gives the cause.

That is the last exception, with two exceptions to the rule. A launcher's own error, such as
torchrun's `ChildFailedError`, only says that a worker died. And when one rank dies, the others fail
after it for having lost their peer.
"""

import re

from gpudeck.ansi import one_line, strip_controls

_MAX_CHARS = 300
_MAX_LINE_CHARS = 2000
_LAST_LINES = 4
# A job that printed this many results after a traceback had caught the exception.
_RESULTS_AFTER_CAUGHT = 20

_PREFIX = re.compile(r"(?:\[[\w \-]{1,30}\]:? ?|[\w\-]{1,30}: (?=\[rank)|\d{1,5}: |[\s|])*")
_EXCEPTION = re.compile(
    r"(?:[A-Za-z_]\w*\.)*(?:[A-Z]\w*)?(?:Error|Exception|Interrupt|Exhausted)(?::.*)?$"
)
_ANY_CLASS = re.compile(r"(?:[A-Za-z_]\w*\.)*[A-Z]\w*[a-z]\w*(?:: .*)?$")
_FRAME = re.compile(r'File ".*", line \d+')
_RESULT = re.compile(r"loss['\"]? ?[=: ] ?['\"]?\d", re.IGNORECASE)
_FROM_LAUNCHER = re.compile(
    r"[\w.]*(?:ChildFailedError|CalledProcessError|ProcessRaisedException|ProcessExitedException"
    r"|SignalException)"
)
_CONSEQUENCE = re.compile(
    r"Connection (?:closed|reset) by|Broken pipe|remote process exited|ncclRemoteError"
    r"|Socket Timeout|exited unexpectedly|^EOFError|^KeyboardInterrupt"
)
_KILLED_WORKER = re.compile(r"Signal \d+ \(SIG(?!TERM)\w+\) received by PID \d+")
_OTHER_ERROR = re.compile(
    r"(?i:\b(?:error|fatal)\b(?:\[\w+\])?:)|No space left on device|Disk quota exceeded"
    r"|command not found|: not found$|No such file or directory|Permission denied|No module named"
    r"|Segmentation fault|Bus error|what\(\):|NCCL (?:WARN|error)"
)


def find_error_line(tail: bytes) -> str | None:
    """Return the line that names a failure's cause, made safe to show, or None if there is none."""
    pieces = re.split(r"[\r\n]+", tail.decode(errors="replace"))
    lines = [strip_controls(piece[:_MAX_LINE_CHARS]).rstrip() for piece in pieces if piece.strip()]
    exceptions = _exceptions(lines)
    own = [line for line in exceptions if not _FROM_LAUNCHER.match(line)]
    killed = [match[0] for line in lines if (match := _KILLED_WORKER.search(line))]
    last_lines = [line.strip() for line in lines[-_LAST_LINES:] if _OTHER_ERROR.search(line)]
    causes = [line for line in own if not _CONSEQUENCE.search(line)]
    found = causes or killed or own or last_lines or exceptions
    if not found:
        return None
    line = one_line(found[-1])
    return line if len(line) <= _MAX_CHARS else line[: _MAX_CHARS - 1] + "…"


def _exceptions(lines: list[str]) -> list[str]:
    """Return the exception lines that the job did not carry on from, without ranks' prefixes."""
    found: list[str] = []
    frame_indent = None
    results = 0
    is_ignored = False
    for line in lines:
        prefix = _PREFIX.match(line)
        indent = prefix.end() if prefix else 0
        text = line[indent:]
        if text.startswith("Exception ignored"):
            is_ignored = True
        elif _FRAME.match(text):
            frame_indent = indent
        elif frame_indent is not None and indent > frame_indent:
            continue  # the frame's source code
        elif _EXCEPTION.match(text) or (frame_indent is not None and _ANY_CLASS.match(text)):
            found += [] if is_ignored else [text.rstrip(":")]
            frame_indent, results, is_ignored = None, 0, False
        elif _RESULT.search(text):
            results += 1
            found = found if results < _RESULTS_AFTER_CAUGHT else []
    return found
