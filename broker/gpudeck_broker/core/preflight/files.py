"""Whether a request's folder and program exist on the hosts that could run it."""

import posixpath
from collections.abc import Callable

from gpudeck.models.agent import Claim, Probe, ProbeResult
from gpudeck.models.base import Offer
from gpudeck.submitting.shell import needs_shell, shell_command
from gpudeck_broker.core.arrays import varies
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.dependencies import live_parents
from gpudeck_broker.core.draft import Draft
from gpudeck_broker.core.model import Worker
from gpudeck_broker.core.preflight.environment import active_environment
from gpudeck_broker.core.preflight.hosts import name_hosts

_OTHER_FOLDERS = [
    Offer(label="Run it in a private folder on the worker", changes={"cwd": None}),
    Offer(label="Run it in the worker's home folder", changes={"cwd": "~"}),
]


def hosts_to_ask(cluster: Cluster, draft: Draft) -> list[Worker]:
    """With no candidate, every host: the request's other faults are worth telling too."""
    hosts = cluster.scheduler.could_run(draft.shape(), draft.spec.request.max_wall_s)
    workers = (cluster.workers[host] for host in hosts or cluster.workers)
    return [worker for worker in workers if worker.state == "online"]


def question(draft: Draft, worker: Worker) -> Probe:
    request, program = draft.spec.request, draft.spec.request.cmd[0]
    cwd = None if request.cwd and varies(request, request.cwd) else request.cwd
    relative = "/" in program and not program.startswith("/")
    elsewhere = request.image or (relative and (request.files or request.snapshot or not cwd))
    cmd = [] if elsewhere or varies(request, program) else [program]
    if cmd and posixpath.basename(program) == "ctest":
        cmd = request.cmd
    probe = Probe(id="", cmd=cmd, cwd=cwd, path=request.env.get("PATH"))
    if environment := active_environment(request):
        probe.folders = [environment]
    if worker.facts.partition:
        shape = draft.shape()
        probe.claim = Claim(
            gpus=shape.gpus, vram_gb=shape.vram_gb, cpus=shape.cpus, ram_gb=shape.ram_gb
        )
        probe.max_wall_s = request.max_wall_s
    return probe


def check_files(cluster: Cluster, draft: Draft, candidates: list[str]) -> None:
    request, answers = draft.spec.request, draft.answers
    draft.spec.expected_run_s = next(
        filter(None, (a.expected_run_s for a in answers.values())), None
    )
    faults = _faults(draft)
    draft.missing = {host: text for _, text, hosts in reversed(faults) for host in hosts}
    if not faults:
        return
    nowhere = set(candidates or answers) <= set(draft.missing)
    # What a job waits for may be the very thing that makes its files.
    stays_held = draft.edit_of and draft.edit_of.held and "hold" not in draft.spec.given
    waits = any((request.hold, stays_held, request.not_before, *live_parents(cluster, request)))
    for field, text, hosts in faults:
        _tell(draft, field, f"{text} on {name_hosts(hosts)}", nowhere, waits or request.force)
    if not waits and not nowhere:
        draft.spec.lacking = frozenset(draft.missing)


def _tell(draft: Draft, field: str | None, fact: str, nowhere: bool, forgiven: bool) -> None:
    fact = fact[0].upper() + fact[1:]
    offers = _OTHER_FOLDERS if field == "cwd" and nowhere else []
    if forgiven:
        draft.warn(field, f"{fact} yet.", offers)
    elif not nowhere:
        draft.warn(field, f"{fact}, so it will run elsewhere.")
    elif field == "cwd":
        draft.refuse(field, f"{fact}; give another folder or none, or send its files.", offers)
    elif field == "cmd":
        advice, offers = _advice(draft)
        draft.refuse(field, f"{fact}; {advice}.", offers)
    else:
        draft.refuse(field, f"{fact}.")


def _advice(draft: Draft) -> tuple[str, list[Offer]]:
    """In words that fit a command line, the form and the API alike."""
    program, *arguments = draft.spec.request.cmd
    if flaw := next(filter(None, (a.program_flaw for a in draft.answers.values())), None):
        return flaw, []
    if not arguments and (" " in program.strip() or needs_shell(program)):
        offer = Offer(label="Run it through a shell", changes={"cmd": shell_command(program)})
        return "a whole command line needs a shell", [offer]
    if "=" in program:
        return "to set a variable, start the command with env", []
    if needs_shell(program):
        return "only a shell knows that word, so run the command through one", []
    return "check its name, and that it is on the job's PATH", []


def _faults(draft: Draft) -> list[tuple[str | None, str, list[str]]]:
    request, answers = draft.spec.request, draft.answers

    def where(test: Callable[[ProbeResult], object]) -> list[str]:
        return [host for host, answer in answers.items() if test(answer)]

    faults: list[tuple[str | None, str, list[str]]] = [
        (
            "cwd",
            f"the folder {request.cwd} does not exist",
            where(lambda a: a.folder_found is False),
        ),
        (
            "cmd",
            f"the program {request.cmd[0]!r} is not found",
            where(lambda a: a.program_found is False and not a.program_flaw),
        ),
        ("cmd", f"the program {request.cmd[0]!r} cannot run", where(lambda a: a.program_flaw)),
    ]
    for refusal in {answer.refusal for answer in answers.values() if answer.refusal}:
        hosts = [host for host, answer in answers.items() if answer.refusal == refusal]
        faults.append((None, f"Slurm refuses it ({refusal.rstrip('.')})", hosts))
    return [fault for fault in faults if fault[2]]
