"""The checks of `gpudeck doctor`: the config file, the broker, and this machine as a worker.

Apart from one trial process in a temporary folder, no check starts or changes anything. Each yields
its findings as it goes, so that the user sees them while a slow check runs.
"""

import os
import re
import shutil
import stat
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from gpudeck.client.blocking import Client, client_of
from gpudeck.client.calls import Call, nothing
from gpudeck.client.proxies import is_loopback
from gpudeck.client.transport import login_name
from gpudeck.config import BROKER_TABLES, ConfigFile
from gpudeck.connection import Connection, configured_url
from gpudeck.errors import GpudeckError, Refused, Unreachable
from gpudeck.home import Home, on_network_file_system
from gpudeck.models.access import Health
from gpudeck.models.request import JobRequest
from gpudeck.models.worker import Worker
from gpudeck.units import GIB, first_few, format_duration, format_size, plural
from gpudeck.version import __version__
from gpudeck_agent.executors.container_runtimes import RUNTIMES, RuntimeCommandError
from gpudeck_agent.executors.local import SupervisorPool
from gpudeck_agent.gpus import open_cards
from gpudeck_agent.settings import AgentSettings
from gpudeck_agent.supervisor.journal import read_status
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_cli.fleet.versions import version_drift
from gpudeck_cli.local import processes
from gpudeck_cli.service import systemd
from gpudeck_cli.service.systemd import SystemdUnit

_BROKER_CHECKS = ("connection", "token", "versions", "clock", "workers")
_REQUEST_TIMEOUT_S = 5
_CLOCK_TOLERANCE_S = 5
_MAX_LISTED = 10
_NEW_TOKEN_FIX = "ask an admin for one (`gpudeck token create NAME`), then run `gpudeck login URL`"
_DISK_FULL_GB = 0.25
_DISK_LOW_GB = 5
_RUNTIME_FIXES = {
    "docker": "start its daemon and join the group docker",
    "podman": "see `podman info`, and your lines in /etc/subuid and /etc/subgid",
    "apptainer": "see `apptainer --debug version`",
}
_TRIAL_COMMAND = ("/bin/sh", "-c", ":")
_TRIAL_TIMEOUT_S = 20
_TRIAL_POLL_S = 0.01

FindingStatus = Literal["ok", "skipped", "warning", "fault"]


@dataclass(frozen=True)
class Finding:
    """One result of a check."""

    check: str
    status: FindingStatus
    detail: str
    """For a warning or a fault: the cause, and how to mend it."""


def run_checks(home: Home, url: str | None) -> Iterator[Finding]:
    """Run every check, against the broker at `url` or the configured one."""
    yield from check_config(home)
    yield from check_broker(home, url)
    yield from check_cards()
    settings = _agent_settings(home)
    yield from check_containers(settings)
    yield from check_disks(home, settings)
    yield from check_job_start()
    yield from check_services(home)


# The config file


def check_config(home: Home) -> Iterator[Finding]:
    """Read config.toml as the agent and the broker would, and check that its token is private."""
    path = home.config_file
    try:
        config = ConfigFile.read(path)
    except GpudeckError as error:
        yield Finding("config", "fault", str(error))
        return
    faults = []
    for check in (_validate_agent_tables, _validate_broker_tables):
        try:
            check(config)
        except GpudeckError as error:
            faults.append(Finding("config", "fault", str(error)))
    if "token" in config.values and path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
        detail = f"Other users can read the token in {path}; run `chmod 600` on it."
        faults.append(Finding("config", "warning", detail))
    fine = f"{path} is valid." if path.exists() else f"There is no {path}, and none is needed."
    yield from faults or [Finding("config", "ok", fine)]


def _validate_agent_tables(config: ConfigFile) -> None:
    config.table(AgentSettings, "agent")


def _validate_broker_tables(config: ConfigFile) -> None:
    if config.values.keys() & BROKER_TABLES:
        from gpudeck_broker.service.settings import Settings

        Settings.read(config.path)


def _agent_settings(home: Home) -> AgentSettings:
    """Return the agent's settings, or the defaults if `check_config` has a fault to report."""
    try:
        return AgentSettings.read(home)
    except GpudeckError:
        return AgentSettings()


# The broker


def check_broker(home: Home, url: str | None) -> Iterator[Finding]:
    """Check the connection, the token, versions, the clock and the workers.

    Each check that an earlier fault keeps from running is reported as skipped.
    """
    done = set()
    try:
        if _has_readable_config(home):
            for finding in _query_broker(home, url):
                done.add(finding.check)
                yield finding
    except GpudeckError as error:
        done.add("connection")
        yield Finding("connection", "fault", str(error))
    for check in _BROKER_CHECKS:
        if check not in done:
            yield Finding(check, "skipped", "Skipped, because a check above failed.")


def check_clock(health: Health, before: float, after: float) -> Finding:
    """Compare this clock with the broker's, which was read between `before` and `after`."""
    broker_time = health.time.timestamp()
    ahead_s = min(max(broker_time, before), after) - broker_time
    if abs(ahead_s) < _CLOCK_TOLERANCE_S:
        return Finding("clock", "ok", "The clock agrees with the broker's.")
    gap = f"{format_duration(abs(ahead_s))} {'ahead of' if ahead_s > 0 else 'behind'}"
    fix = "turn on time sync on both (`timedatectl set-ntp true`)"
    return Finding("clock", "warning", f"This clock is {gap} the broker's; {fix}.")


def check_versions(broker_version: str, workers: list[Worker]) -> Iterator[Finding]:
    """Compare the versions of this command and of the workers with the broker's."""
    drifted = [
        worker.host for worker in workers if version_drift(worker.version, broker_version) != "same"
    ]
    own = version_drift(__version__, broker_version)
    if own != "same":
        behind = "the broker" if own == "newer" else "gpudeck on this machine"
        detail = (
            f"This command is version {__version__} and the broker is {broker_version}; upgrade "
            f"{behind}."
        )
        yield Finding("versions", "warning", detail)
    if drifted:
        hosts = first_few(drifted, _MAX_LISTED)
        detail = (
            f"These workers do not run the broker's version {broker_version}: {hosts}; see "
            "`gpudeck fleet status`."
        )
        yield Finding("versions", "warning", detail)
    if own == "same" and not drifted:
        yield Finding(
            "versions",
            "ok",
            f"Every part of gpudeck that was checked runs version {broker_version}.",
        )


def check_workers(workers: list[Worker]) -> Iterator[Finding]:
    """Report workers that are silent, and the warnings that the broker has about any."""
    silent = [worker.host for worker in workers if worker.state != "online"]
    warnings = []
    for worker in workers:
        warnings += [f"{worker.host}: {text}" for text in worker.warnings]
    if not workers:
        detail = (
            "No worker has joined; run `gpudeck fleet add USER@HOST`, or `gpudeck agent` on a host."
        )
        yield Finding("workers", "warning", detail)
    elif silent:
        fix = "run `gpudeck doctor` there, or `gpudeck forget HOST` if it is gone for good"
        yield Finding(
            "workers", "warning", f"Not responding: {first_few(silent, _MAX_LISTED)}; {fix}."
        )
    elif not warnings:
        yield Finding("workers", "ok", f"{plural(len(workers), 'worker')} online.")
    for warning in warnings[:_MAX_LISTED]:
        yield Finding("workers", "warning", warning)
    if len(warnings) > _MAX_LISTED:
        yield Finding("workers", "warning", "There are more warnings; see `gpudeck workers`.")


def check_access(client: Client) -> Iterator[Finding]:
    """Ask the preflight whether hosts lack this person's account, or may not enter this folder."""
    with suppress(GpudeckError, OSError, ValueError):
        found = client.preflight(JobRequest(cmd=["true"], cwd=os.getcwd()))
        for problem in found.validation.problems:
            if re.match(r"Permission denied|The account |'\S+' is a system", problem.message):
                is_error = problem.severity == "error"
                yield Finding("jobs", "fault" if is_error else "warning", problem.message)


def _query_broker(home: Home, url: str | None) -> Iterator[Finding]:
    """Yield the findings of the broker's checks, stopping at the first that rules out the rest."""
    if not (url or configured_url(home) or _local_broker_is_running(home)):
        fix = "`gpudeck up` starts it, and `gpudeck login URL` joins another"
        yield Finding("connection", "warning", f"The local broker is not running; {fix}.")
        return
    connection = Connection.find(url, home=home)
    with client_of(connection, timeout_s=_REQUEST_TIMEOUT_S) as client:
        try:
            caller = client.whoami()
        except Refused as refusal:
            yield _connection_ok(client.url)
            cause = "The broker does not know this token" if connection.token else "No token is set"
            detail = f"{cause}; {_NEW_TOKEN_FIX}." if refusal.status == 401 else str(refusal)
            yield Finding("token", "fault", detail)
            return
        before = time.time()
        health = client.health()
        after = time.time()
        workers = None if caller.role == "agent" else client.workers()
        denials = list(check_access(client)) if caller.role in ("admin", "user") else []
        yield _connection_ok(client.url)
        yield from _check_standbys(connection, client.url)
    yield from (Finding("connection", "warning", warning) for warning in health.warnings)
    yield Finding(
        "token", "ok", f"The token belongs to {caller.name}, and has the role {caller.role}."
    )
    yield from (Finding("limits", "warning", advice) for advice in health.advice)
    yield from check_versions(health.version, workers or [])
    yield check_clock(health, before, after)
    if workers is None:
        yield Finding("workers", "skipped", "An agent's token cannot list the workers.")
    else:
        yield from check_workers(workers)
    yield from denials


def _check_standbys(connection: Connection, serving: str) -> Iterator[Finding]:
    """Warn of each configured broker, other than the one `serving`, that does not answer."""
    for url in connection.urls:
        if url == serving:
            continue
        with client_of(replace(connection, urls=(url,)), timeout_s=_REQUEST_TIMEOUT_S) as client:
            try:
                client._send(Call("GET", "/livez", nothing))
            except Unreachable as outage:
                yield Finding("connection", "warning", f"A standby is down. {outage}")


def _connection_ok(url: str) -> Finding:
    parts = urlsplit(url)
    if parts.scheme == "http" and not is_loopback(parts.hostname or ""):
        advice = "Tokens are sent unencrypted; outside a trusted network, use HTTPS."
        return Finding("connection", "ok", f"The broker answers at {url}. {advice}")
    return Finding("connection", "ok", f"The broker answers at {url}.")


def _has_readable_config(home: Home) -> bool:
    try:
        ConfigFile.read(home.config_file)
    except GpudeckError:
        return False
    return True


def _local_broker_is_running(home: Home) -> bool:
    try:
        return processes.broker_is_running(home)
    except OSError:  # the check of the disk names the cause
        return False


# This machine


def check_cards() -> Iterator[Finding]:
    """Read the GPUs as an agent would, and report the driver's faults and any lost card."""
    with closing(open_cards(None, os.environ)) as source:
        cards, fault = source.read()
    models = Counter(
        f"{card.model} ({format_size(card.total_gb)})" for card in cards if not card.lost
    )
    limit = os.environ.get("CUDA_VISIBLE_DEVICES")
    if fault:
        yield Finding("nvml", "fault", fault)
    elif models:
        found = ", ".join(f"{count}× {model}" for model, count in models.items())
        within = "" if limit is None else f", within CUDA_VISIBLE_DEVICES={limit}"
        yield Finding("nvml", "ok", f"{found}{within}.")
    elif limit is not None and not cards:
        detail = f"CUDA_VISIBLE_DEVICES={limit!r} matches no GPU; unset it to use them all."
        yield Finding("nvml", "warning", detail)
    elif not cards:
        yield Finding(
            "nvml", "skipped", "This machine has no NVIDIA or AMD GPU; it can run CPU jobs."
        )
    for card in cards:
        if card.fault:
            detail = f"GPU {card.index} is faulty ({card.fault.reason}). {card.fault.remedy}"
            yield Finding("nvml", "fault", detail)
        elif card.lost and not fault:
            fix = "see `nvidia-smi` and `dmesg`; the host may need a reboot"
            detail = f"GPU {card.index} does not answer ({card.lost.rstrip('.')}); {fix}."
            yield Finding("nvml", "fault", detail)


def check_containers(settings: AgentSettings) -> Iterator[Finding]:
    """Check that each container runtime that is installed and allowed also works."""
    try:
        paths = {name: shutil.which(name) for name in settings.containers.chosen()}
    except GpudeckError as error:
        yield Finding("containers", "fault", str(error))
        return
    found = {name: path for name, path in paths.items() if path}
    if not found:
        detail = "No Podman, Docker or Apptainer is in use; only jobs with --image need one."
        yield Finding("containers", "skipped", detail)
    for name, path in found.items():
        try:
            RUNTIMES[name](name, path, settings.containers.args(name)).check()
        except (RuntimeCommandError, OSError) as error:
            detail = f"{name} is installed but does not work ({error}); {_RUNTIME_FIXES[name]}."
            yield Finding("containers", "warning", detail)
        else:
            yield Finding("containers", "ok", f"{name} works.")


def check_disks(home: Home, settings: AgentSettings) -> Iterator[Finding]:
    """Check every folder that the agent and the broker write in."""
    yield check_folder(home.state_dir, "set GPUDECK_HOME to another folder")
    if settings.tmp_dir:
        yield check_folder(Path(settings.tmp_dir).expanduser(), "change tmp_dir under [agent]")
    data_dir = _data_dir(home)
    if data_dir:
        yield check_folder(data_dir, "change data_dir under [broker]")
    if on_network_file_system(home.state_dir):
        detail = f"{home.state_dir} is on a network file system; set GPUDECK_HOME to a local disk."
        yield Finding("disk", "warning", detail)


def check_folder(folder: Path, fix: str, low_gb: float = _DISK_LOW_GB) -> Finding:
    """Check that `folder` can be written in or created, and that its disk has space."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return Finding(
            "disk", "fault", f"Cannot write in {nearest}; fix its permissions, or {fix}."
        )
    free_gb = shutil.disk_usage(nearest).free / GIB
    free_text = f"{format_size(free_gb)} free for {folder}"
    if free_gb >= low_gb:
        return Finding("disk", "ok", f"{free_text}.")
    detail = f"Only {free_text}; free some space, or {fix}."
    return Finding("disk", "fault" if free_gb < _DISK_FULL_GB else "warning", detail)


def check_services(home: Home) -> Iterator[Finding]:
    """Check that the installed systemd services run, and will outlast the user's logout."""
    system_unit = SystemdUnit.of_system()
    if system_unit.is_installed and not systemd.unavailable_reason(is_system=True):
        yield _check_unit(system_unit)
    units = [SystemdUnit.find("broker", home), SystemdUnit.find("agent", home)]
    units = [unit for unit in units if unit.is_installed]
    if not units:
        return
    fault = systemd.unavailable_reason()
    if fault:
        detail = f"{fault} Run this from an ssh or console login, or `gpudeck service uninstall`."
        yield Finding("services", "warning", detail)
        return
    yield from map(_check_unit, units)
    if not systemd.linger_is_enabled():
        fix = f"run `loginctl enable-linger {login_name()}`"
        yield Finding(
            "services", "warning", f"The services and their jobs will be stopped at logout; {fix}."
        )


def _check_unit(unit: SystemdUnit) -> Finding:
    state = systemd.unit_state(unit).get("ActiveState")
    if state == "active":
        return Finding("services", "ok", f"{unit.name} is running.")
    fix = f"see `{systemd.log_command(unit)}`, then `{unit.systemctl} restart {unit.name}`"
    return Finding("services", "fault", f"{unit.name} is {state}; {fix}.")


def check_job_start(cmd: Sequence[str] = _TRIAL_COMMAND) -> Iterator[Finding]:
    """Start a trial process as an agent starts a job: under a real supervisor."""
    try:
        with tempfile.TemporaryDirectory(prefix="gpudeck-doctor-") as folder:
            failure = _run_trial(Plan(folder, cmd, folder, {}, 2**16, max_wall_s=_TRIAL_TIMEOUT_S))
    except OSError as error:
        failure = f"{error}."
    if failure:
        yield Finding("jobs", "fault", f"A trial job failed under {sys.executable}: {failure}")
    else:
        yield Finding("jobs", "ok", "A trial job ran.")


def _run_trial(plan: Plan) -> str | None:
    """Return what went wrong as a sentence, or None if the command succeeded."""
    with closing(SupervisorPool(os.environ)) as supervisors:
        supervisors.hand_over("trial", plan)
        deadline = time.monotonic() + _TRIAL_TIMEOUT_S
        while supervisors.is_busy_with("trial") and time.monotonic() < deadline:
            time.sleep(_TRIAL_POLL_S)
        supervisors.log_errors()
        status = read_status(plan.folder)
        error = status.fault or supervisors.last_error or supervisors.refusals.get("trial")
        if error:
            return f"{error.strip().splitlines()[-1]}."
    if status.ended_at is None:
        return "its supervisor was killed or did not answer."
    if status.detail:
        return status.detail
    return f"it exited with code {status.exit_code}." if status.exit_code else None


def _data_dir(home: Home) -> Path | None:
    try:
        chosen = ConfigFile.read(home.config_file).values.get("broker", {}).get("data_dir")
    except GpudeckError:
        return None
    return Path(chosen).expanduser() if isinstance(chosen, str) else None
