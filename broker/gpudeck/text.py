"""Turns the bytes of a file that a user saved into text."""

import webencodings


def decode_text(data: bytes) -> str:
    """Decode UTF-8, or the UTF-16 that Excel and PowerShell save with a byte-order mark.

    Raises `UnicodeError` if the bytes are neither.
    """
    text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    return text
