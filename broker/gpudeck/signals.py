"""Signal names as users type them. Names travel instead of numbers, which differ between hosts."""

import signal

from gpudeck.errors import BadValue

DEFAULT_WARNING_S = 60.0
"""How long before the time limit the warning signal is sent, if the user does not say."""


def parse_signal(typed: str) -> str:
    """Return a signal's name without `SIG`, given `USR1`, `sigusr1` or `10`."""
    word = typed.strip().upper().removeprefix("SIG")
    try:
        found = signal.Signals(int(word)) if word.isdecimal() else signal.Signals[f"SIG{word}"]
    except (KeyError, ValueError):
        raise BadValue(f"{typed!r} is not a signal; write a name like USR1, INT or HUP") from None
    return found.name.removeprefix("SIG")
