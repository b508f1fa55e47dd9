"""The `{key}` placeholders of an array, in text that no shell reads."""

import re
from collections.abc import Container, Mapping

PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}]+)\}")
"""`${name}` belongs to the shell, so it never matches."""

NAMED_PLACEHOLDER = re.compile(r"(?<![$%@\\])\{([^\W\d]\w*)(?::raw)?\}")
"""What a user most likely meant as a placeholder, for finding those that have no values."""

RAW_SUFFIX = ":raw"


def key_of(name: str, keys: Container[str]) -> str | None:
    """Return the key that `{name}` stands for, or None if the braces are ordinary text."""
    return next((key for key in (name, name.removesuffix(RAW_SUFFIX)) if key in keys), None)


def keys_in(text: str, keys: Container[str]) -> set[str]:
    """Return those of `keys` that the text has a placeholder for."""
    return {key for name in PLACEHOLDER.findall(text) if (key := key_of(name, keys))}


def fill_text(text: str, values: Mapping[str, str]) -> str:
    """Replace the placeholders in one pass, so that braces in a value stay as they are."""

    def replace(match: re.Match[str]) -> str:
        key = key_of(match[1], values)
        return values[key] if key else match[0]

    return PLACEHOLDER.sub(replace, text) if "{" in text else text
