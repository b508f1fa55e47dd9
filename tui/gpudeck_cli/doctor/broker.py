"""The way to the broker, and what it says of itself and of its workers."""

import time
from collections.abc import Iterator
from dataclasses import replace
from urllib.parse import urlsplit

from gpudeck.client.blocking import client_of
from gpudeck.client.calls import Call, nothing
from gpudeck.client.transport import is_loopback
from gpudeck.config import ConfigFile
from gpudeck.connection import Connection, configured_url
from gpudeck.errors import GpudeckError, Refused, Unreachable
from gpudeck.home import Home
from gpudeck.models.access import Health
from gpudeck.models.worker import Worker
from gpudeck.units import format_duration, plural
from gpudeck.version import __version__
from gpudeck_cli.doctor.finding import Finding
from gpudeck_cli.fleet.drift import drift
from gpudeck_cli.local import places

_CHECKS = ("connection", "token", "versions", "clock", "workers")
_PATIENCE_S = 5
_CLOCK_SLACK_S = 5
_MOST_NAMED = 10
_NEW_TOKEN = "ask an admin for one (`gpudeck token create NAME`), then run `gpudeck login URL`"


def check_broker(home: Home, url: str | None) -> Iterator[Finding]:
    """Each check that a fault keeps from running is reported as skipped."""
    done = set()
    try:
        for finding in _findings(home, url) if _has_readable_config(home) else ():
            done.add(finding.check)
            yield finding
    except GpudeckError as error:
        done.add("connection")
        yield Finding("connection", "fault", str(error))
    for check in _CHECKS:
        if check not in done:
            yield Finding(check, "skipped", "It needs the checks above to pass.")


def check_clock(health: Health, before: float, after: float) -> Finding:
    """The broker read its clock at some moment between the two."""
    theirs = health.time.timestamp()
    ahead_s = min(max(theirs, before), after) - theirs
    if abs(ahead_s) < _CLOCK_SLACK_S:
        return Finding("clock", "ok", "It agrees with the broker's.")
    gap = f"{format_duration(abs(ahead_s))} {'ahead of' if ahead_s > 0 else 'behind'}"
    fix = "turn on time sync on both (`timedatectl set-ntp true`)"
    return Finding("clock", "warning", f"This clock is {gap} the broker's; {fix}.")


def check_versions(brokers: str, workers: list[Worker]) -> Iterator[Finding]:
    drifted = [w.host for w in workers if drift(w.version, brokers) != "same"]
    if (own := drift(__version__, brokers)) != "same":
        behind = "the broker" if own == "newer" else "gpudeck here"
        detail = f"This is {__version__} and the broker is {brokers}; upgrade {behind}."
        yield Finding("versions", "warning", detail)
    if drifted:
        detail = f"Not on the broker's {brokers}: {_some(drifted)}; see `gpudeck fleet status`."
        yield Finding("versions", "warning", detail)
    if own == "same" and not drifted:
        yield Finding("versions", "ok", f"All that can be seen from here run {brokers}.")


def check_workers(workers: list[Worker]) -> Iterator[Finding]:
    silent = [worker.host for worker in workers if worker.state != "online"]
    warnings = [f"{worker.host}: {text}" for worker in workers for text in worker.warnings]
    if not workers:
        detail = "None has joined; run `gpudeck fleet add USER@HOST`, or `gpudeck agent` on a host."
        yield Finding("workers", "warning", detail)
    elif silent:
        fix = "run `gpudeck doctor` there, or `gpudeck forget HOST` if it is gone for good"
        yield Finding("workers", "warning", f"Silent: {_some(silent)}; {fix}.")
    elif not warnings:
        yield Finding("workers", "ok", f"{plural(len(workers), 'worker')} online.")
    for warning in warnings[:_MOST_NAMED]:
        yield Finding("workers", "warning", warning)
    if len(warnings) > _MOST_NAMED:
        yield Finding("workers", "warning", "There are more; see `gpudeck workers`.")


def _has_readable_config(home: Home) -> bool:
    try:
        ConfigFile.read(home.config_file)
    except GpudeckError:
        return False
    return True


def _runs_here(home: Home) -> bool:
    try:
        return places.broker_runs(home)
    except OSError:  # the check of the disk names the cause
        return False


def _findings(home: Home, url: str | None) -> Iterator[Finding]:
    if not (url or configured_url(home) or _runs_here(home)):
        fix = "`gpudeck up` starts it, and `gpudeck login URL` joins another"
        yield Finding("connection", "warning", f"The local broker is not running; {fix}.")
        return
    connection = Connection.find(url, home=home)
    with client_of(connection, timeout_s=_PATIENCE_S) as client:
        try:
            caller = client.whoami()
        except Refused as refusal:
            yield _reached(client.url)
            cause = "The broker does not know this token" if connection.token else "None is set"
            detail = f"{cause}; {_NEW_TOKEN}." if refusal.status == 401 else str(refusal)
            yield Finding("token", "fault", detail)
            return
        before, health, after = time.time(), client.health(), time.time()
        workers = None if caller.role == "agent" else client.workers()
        yield _reached(client.url)
        yield from _standbys(connection, client.url)
    yield from (Finding("connection", "warning", warning) for warning in health.warnings)
    yield Finding("token", "ok", f"It is {caller.name}'s, with the role {caller.role}.")
    yield from check_versions(health.version, workers or [])
    yield check_clock(health, before, after)
    if workers is None:
        yield Finding("workers", "skipped", "An agent's token cannot list them.")
    else:
        yield from check_workers(workers)


def _reached(url: str) -> Finding:
    parts = urlsplit(url)
    if parts.scheme == "http" and not is_loopback(parts.hostname or ""):
        advice = "Tokens travel in the clear; outside a trusted network, use HTTPS."
        return Finding("connection", "ok", f"The broker answers at {url}. {advice}")
    return Finding("connection", "ok", f"The broker answers at {url}.")


def _standbys(connection: Connection, serving: str) -> Iterator[Finding]:
    for url in (url for url in connection.urls if url != serving):
        with client_of(replace(connection, urls=(url,)), timeout_s=_PATIENCE_S) as client:
            try:
                client._send(Call("GET", "/livez", nothing))
            except Unreachable as outage:
                yield Finding("connection", "warning", f"A standby is down. {outage}")


def _some(hosts: list[str]) -> str:
    more = f" and {len(hosts) - _MOST_NAMED} more" if len(hosts) > _MOST_NAMED else ""
    return ", ".join(hosts[:_MOST_NAMED]) + more
