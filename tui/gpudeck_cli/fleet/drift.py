"""How a version stands to the broker's."""

from typing import Literal

from packaging.version import InvalidVersion, Version

Drift = Literal["same", "older", "newer", "different"]


def drift(version: str, brokers: str) -> Drift:
    try:
        ours, theirs = Version(version), Version(brokers)
    except InvalidVersion:
        return "same" if version == brokers else "different"
    return "same" if ours == theirs else "older" if ours < theirs else "newer"
