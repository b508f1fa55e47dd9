"""Compares the version of a worker or a client with the broker's."""

from typing import Literal

from packaging.version import InvalidVersion, Version

Drift = Literal["same", "older", "newer", "different"]


def version_drift(version: str, broker_version: str) -> Drift:
    """Say how `version` relates to the broker's. Versions with no order are only "different"."""
    try:
        parsed = Version(version)
        brokers = Version(broker_version)
    except InvalidVersion:
        return "same" if version == broker_version else "different"
    if parsed == brokers:
        return "same"
    return "older" if parsed < brokers else "newer"
