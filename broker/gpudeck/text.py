"""Decodes, checks and orders the text that users give."""

import re
from functools import lru_cache


def decode_text(data: bytes) -> str:
    """Decode UTF-8, or the UTF-16 that Excel and PowerShell save with a byte-order mark.

    Raises `UnicodeError` if the bytes are neither.
    """
    import webencodings

    text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    return text


def is_utf8(text: str) -> bool:
    """Tell whether a path, an argument or a variable is free of bytes that are not UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


@lru_cache(maxsize=4096)
def natural_sort_key(name: str) -> str:
    """Return a sort key that ignores case and puts gpu2 before gpu10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name.lower())
