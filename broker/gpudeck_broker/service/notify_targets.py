"""Lets each person choose a target for their own notifications, within what the admin allows.

The broker sends to that URL from inside the lab's network, so `notify_targets` in `[limits]` lists
the schemes and hosts that are allowed. Apprise reads more from a URL than its host: options after
`?` can name another server or a file on the broker's disk, and a space or a comma starts a second
URL. A user's URL may therefore hold none of these.

The target is stored with the person's token. It survives `--replace`, and goes with a revoke.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from gpudeck.errors import Refused
from gpudeck.models.access import Caller, NewNotifyTarget
from gpudeck_broker.core.accounts import person_token
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Token

_PLAIN_URL = re.compile(
    r"(?P<scheme>[A-Za-z0-9]+)://"
    r"(?:[\w.~%+=:-]+@)?"
    r"(?P<host>[\w.-]+(?::[\w-]+)?)"
    r"(?:/[\w.~%+=@#/-]*)?",
    re.ASCII,
)


def why_not_allowed(url: str, allowed: Sequence[str]) -> str | None:
    """Return why a user may not be notified at a URL, or None. The answer never repeats the URL."""
    if not allowed:
        return (
            "This broker does not let users set a notification URL; an admin can add "
            "notify_targets to [limits]."
        )
    match = _PLAIN_URL.fullmatch(url)
    if match is None:
        return (
            "Write the URL like SCHEME://HOST/PATH, with no spaces, commas or options after '?'; "
            "write other special characters as %XX."
        )
    origin = f"{match['scheme']}://{match['host']}".lower()
    if any(fnmatchcase(origin, pattern.lower().rstrip("/")) for pattern in allowed):
        return None
    return f"notify_targets in [limits] allows only these schemes and hosts: {', '.join(allowed)}."


def own_token(cluster: Cluster, caller: Caller) -> Token:
    """Return the token that holds the caller's target, or refuse a caller who has none."""
    if caller.job_id is not None:
        raise Refused("A job's token cannot read or set its owner's notification URL.", 403)
    token = person_token(cluster, caller.name) if caller.revocable else None
    if token is None:
        raise Refused(
            "The broker's own admin token has no notification URL; add a [notify.NAME] table to "
            "the broker's config, or use a token that has your name.",
            403,
        )
    return token


def set_target(
    cluster: Cluster, caller: Caller, target: NewNotifyTarget, allowed: Sequence[str]
) -> Token:
    """Store the caller's target, or remove it given no URL, and return the changed token."""
    old = own_token(cluster, caller)
    error = why_not_allowed(target.url, allowed) if target.url is not None else None
    if error:
        raise Refused(error)
    token = replace(old, notify_url=target.url, notify_only_failures=target.only_failures)
    cluster.tokens[token.digest] = token
    cluster.changes.tokens[token.name] = token
    # Only the scheme, as everyone reads events and some services put their secret in the host.
    scheme = target.url.partition(":")[0] if target.url else None
    cluster.emit("notify_changed", by=caller.name, scheme=scheme)
    return token


def without_secrets(url: str, allowed: Sequence[str]) -> str:
    """Return a target's scheme, and also its host if the config names that host in full."""
    match = _PLAIN_URL.fullmatch(url)
    origin = f"{match['scheme']}://{match['host']}" if match else ""
    return f"{origin}/..." if origin in allowed else f"{url.partition(':')[0]}://..."
