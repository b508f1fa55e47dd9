"""Answers the preflight's questions about this host."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import psutil

from gpudeck.models.agent import FoundProcess, Probe, ProbeResult
from gpudeck.models.worker import CardReading
from gpudeck_agent.attempt import Attempt, printable
from gpudeck_agent.executors.adopted import age_s
from gpudeck_agent.supervisor.launch import WINDOWS_LINE_ENDS, find_program, has_windows_shebang
from gpudeck_agent.supervisor.system import family, processes

T = TypeVar("T")

# Stands for a private folder, which is empty.
_NO_FOLDER = os.devnull


def look_for_files(probe: Probe, result: ProbeResult) -> ProbeResult:
    """Adds to what the executor found."""
    cwd = probe.cwd and os.path.expanduser(probe.cwd)
    if cwd:
        result.folder_found = os.path.isdir(cwd) and os.access(cwd, os.X_OK)
    result.missing_folders = [folder for folder in probe.folders if not os.path.isdir(folder)]
    if not probe.cmd:
        return result
    name = probe.cmd[0]
    path = os.environ.get("PATH") if probe.path is None else probe.path
    with suppress(ValueError):
        found = find_program(name, path, cwd or _NO_FOLDER)
        result.program_flaw = _flaw(name, found, cwd or _NO_FOLDER)
        result.program_found = bool(found) and not result.program_flaw
        result.program_path = printable(found) if result.program_found else None
    if result.program_found and any("ctest" in word for word in probe.cmd):
        from gpudeck_agent.ctest import expected_seconds

        result.expected_run_s = expected_seconds(probe.cmd, cwd)
    return result


def _flaw(name: str, found: str | None, cwd: str) -> str | None:
    """Why a file that the user can see would not run."""
    if found and not os.access(found, os.X_OK):
        return "it is not executable, so put its interpreter before it, or run chmod +x on it"
    if found:
        return WINDOWS_LINE_ENDS if has_windows_shebang(found) else None
    if "/" not in name and os.path.isfile(os.path.join(cwd, name)):
        return "the job's folder is not on its PATH, so put ./ or its interpreter before it"
    return None


def look_for_process(
    probe_id: str, pid: int, running: Sequence[Attempt], cards: Sequence[CardReading]
) -> ProbeResult:
    table = processes()
    tree = {each.pid for each in family(table, [pid])}
    refusal = None
    if pid not in tree:
        refusal = f"There is no process {pid} on this host."
    elif os.getpid() in tree:
        refusal = f"Process {pid} is the agent itself, or has it among its children."
    for attempt in running:
        root = attempt.status.supervisor or attempt.status.pid or 0
        if not refusal and tree & {each.pid for each in family(table, [root])}:
            refusal = f"Process {pid} is already counted in job {attempt.assignment.job_id}."
    if refusal:
        return ProbeResult(id=probe_id, refusal=refusal)
    return ProbeResult(id=probe_id, process=_described(pid, tree, cards))


def _described(pid: int, tree: set[int], cards: Sequence[CardReading]) -> FoundProcess:
    def ask(question: Callable[[psutil.Process], T]) -> T | None:
        with suppress(psutil.Error, OSError):
            return question(psutil.Process(pid))
        return None

    held = {card.uuid: [p for p in card.processes if p.pid in tree] for card in cards}
    sizes = [sum(p.vram_gb or 0 for p in holders) for holders in held.values()]
    words = ask(psutil.Process.cmdline) or [ask(psutil.Process.name) or ""]
    return FoundProcess(
        cmd=[printable(word) or "" for word in words],
        cwd=printable(ask(psutil.Process.cwd)) or None,
        user=printable(ask(psutil.Process.username)),
        age_s=age_s(pid),
        cards=[uuid for uuid, holders in held.items() if holders],
        vram_gb=max(sizes, default=0) or None,
    )
