"""Answers the broker's probes, which ask what this host has.

The preflight asks about a job's folder, program and account, and about the network between hosts.
`adopt` asks about a process, and a resume or a transfer about the files that a job has left.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TypeVar

import psutil

from gpudeck.models.agent import (
    FoundProcess,
    Probe,
    ProbeResult,
)
from gpudeck.models.worker import CardReading
from gpudeck_agent.attempts import AttemptStore, SavedFiles, TrackedAttempt, printable
from gpudeck_agent.executors.base import Executor
from gpudeck_agent.executors.unsupervised import process_age_s
from gpudeck_agent.job_storage import JobStorage
from gpudeck_agent.network import HostNetwork, unreachable_peers
from gpudeck_agent.owners import NoAccount, Owner, owner_of
from gpudeck_agent.supervisor.launch import WINDOWS_LINE_ENDS, find_program, has_windows_shebang
from gpudeck_agent.supervisor.privileges import describe_own_account
from gpudeck_agent.supervisor.system import list_processes, with_descendants

T = TypeVar("T")
# Stands for a private folder, which is empty.
_NO_FOLDER = os.devnull


@dataclass(frozen=True)
class ProbeResponder:
    """Looks up the answer to a probe. A lookup may block, and so must not run on the loop."""

    executor: Executor
    store: AttemptStore
    storage: JobStorage
    cards: Callable[[], Sequence[CardReading]]
    network: HostNetwork | None

    def answer(self, probe: Probe) -> ProbeResult:
        """Answer a question of the preflight, or of `adopt` if the probe has a pid."""
        if probe.listen:
            return ProbeResult(
                id=probe.id, port=self.network.listen_briefly() if self.network else None
            )
        if probe.connect:
            return ProbeResult(id=probe.id, unreachable=unreachable_peers(probe.connect))
        if probe.pid is None:
            try:
                return self._probe_as(owner_of(probe.account), probe)
            except NoAccount as error:
                return ProbeResult(id=probe.id, account_flaw=error.clause)
        if self.executor.remote:
            return ProbeResult(id=probe.id, refusal="A Slurm worker cannot adopt a process.")
        return _probe_process(probe.id, probe.pid, self.store.running(), self.cards())

    def _probe_as(self, owner: Owner, probe: Probe) -> ProbeResult:
        """Look for a job's folders and program with the rights that the job would have."""
        result = self.executor.probe(probe)
        if _mentions_ctest(probe):
            import_module("gpudeck_agent.ctest")  # now, since the owner can import nothing
        login = owner.account.login if owner.account else describe_own_account()
        result = ProbeResult(**owner.call(lambda: vars(_probe_files(probe, result, login))))
        if probe.job_key is not None:
            saved = SavedFiles(*owner.call(partial(self.storage.of(owner).saved, probe.job_key)))
            result.has_checkpoint = saved.checkpoint_dir is not None
            result.has_private_folder = saved.wrote_files
            if probe.measure:
                sizes = owner.call(partial(self.storage.of(owner).sizes, probe.job_key))
                result.private_bytes, result.checkpoint_bytes = sizes
        return result


def _mentions_ctest(probe: Probe) -> bool:
    return any("ctest" in word for word in probe.cmd)


def _is_denied(path: str) -> bool:
    """Return whether a folder on the way to a path is closed to this process."""
    try:
        os.stat(path)
    except (OSError, ValueError) as error:
        return isinstance(error, PermissionError)
    return False


def _probe_files(probe: Probe, result: ProbeResult, login: str) -> ProbeResult:
    """Look for a job's folders and program, and add the findings to the executor's result."""
    cwd = probe.cwd and os.path.expanduser(probe.cwd)
    if cwd:
        result.folder_found = os.path.isdir(cwd) and os.access(cwd, os.X_OK)
        result.folder_denied_to = login if _is_denied(f"{cwd}/.") else None
    result.missing_folders = [folder for folder in probe.folders if not os.path.isdir(folder)]
    if not probe.cmd:
        return result
    name = probe.cmd[0]
    path = os.environ.get("PATH") if probe.path is None else probe.path
    with suppress(ValueError):
        found = find_program(name, path, cwd or _NO_FOLDER)
        result.program_flaw = _why_not_runnable(name, found, cwd or _NO_FOLDER)
        if not found and name.startswith("/") and _is_denied(name):
            result.program_flaw = f"permission is denied for {login}, so move it or open its folder"
        result.program_found = bool(found) and not result.program_flaw
        result.program_path = printable(found) if result.program_found else None
    if result.program_found and _mentions_ctest(probe):
        from gpudeck_agent.ctest import expected_seconds

        result.expected_run_s = expected_seconds(probe.cmd, cwd)
    return result


def _why_not_runnable(name: str, found: str | None, cwd: str) -> str | None:
    """Return why a file that the user can see would not run, or None."""
    if found and not os.access(found, os.X_OK):
        return "it is not executable, so put its interpreter before it, or run chmod +x on it"
    if found:
        return WINDOWS_LINE_ENDS if has_windows_shebang(found) else None
    if "/" not in name and os.path.isfile(os.path.join(cwd, name)):
        return "the job's folder is not on its PATH, so put ./ or its interpreter before it"
    return None


def _probe_process(
    probe_id: str, pid: int, running: Sequence[TrackedAttempt], cards: Sequence[CardReading]
) -> ProbeResult:
    """Describe a process that a user wants to adopt, or say why it cannot be adopted."""
    table = list_processes()
    tree = {each.pid for each in with_descendants(table, [pid])}
    refusal = None
    if pid not in tree:
        refusal = f"There is no process {pid} on this host."
    elif os.getpid() in tree:
        refusal = f"Process {pid} is the agent itself, or has it among its children."
    for attempt in running:
        root = attempt.status.supervisor or attempt.status.pid or 0
        if not refusal and tree & {each.pid for each in with_descendants(table, [root])}:
            refusal = f"Process {pid} is already counted in job {attempt.assignment.job_id}."
    if refusal:
        return ProbeResult(id=probe_id, refusal=refusal)
    process = _describe_process(pid, tree, cards)
    try:
        owner_of(process.user or "root")
    except NoAccount as error:
        return ProbeResult(id=probe_id, refusal=f"Process {pid} cannot be a job: {error.clause}.")
    return ProbeResult(id=probe_id, process=process)


def _describe_process(pid: int, tree: set[int], cards: Sequence[CardReading]) -> FoundProcess:
    """Describe a process and the GPU use of its tree, leaving out what cannot be read."""

    def read(getter: Callable[[psutil.Process], T]) -> T | None:
        with suppress(psutil.Error, OSError):
            return getter(psutil.Process(pid))
        return None

    held = {card.uuid: [p for p in card.processes if p.pid in tree] for card in cards}
    sizes = [sum(p.vram_gb or 0 for p in holders) for holders in held.values()]
    words = read(psutil.Process.cmdline) or [read(psutil.Process.name) or ""]
    return FoundProcess(
        cmd=[printable(word) or "" for word in words],
        cwd=printable(read(psutil.Process.cwd)) or None,
        user=printable(read(psutil.Process.username)),
        age_s=process_age_s(pid),
        cards=[uuid for uuid, holders in held.items() if holders],
        vram_gb=max(sizes, default=0) or None,
    )
