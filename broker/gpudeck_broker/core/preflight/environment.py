"""Keeps a job off the hosts that lack the venv or conda environment that it was submitted from.

Such a host would run the job all the same, under some other Python further down the PATH.
"""

from gpudeck.models.request import JobRequest
from gpudeck_broker.core.arrays import varies
from gpudeck_broker.core.draft import Draft
from gpudeck_broker.core.preflight.hosts import name_hosts


def active_environment(request: JobRequest) -> str | None:
    """Return the folder of the job's venv or conda environment. An image brings its own."""
    prefix = request.env.get("VIRTUAL_ENV") or request.env.get("CONDA_PREFIX")
    return None if not prefix or request.image or varies(request, prefix) else prefix


def check_environment(draft: Draft) -> None:
    """Pass over the hosts that lack the environment, provided that a usable host has it.

    If none has it, the job was probably submitted from a laptop for the hosts' own Python, so it
    only gets a warning.
    """
    prefix = active_environment(draft.spec.request)
    lacking = _hosts_without(draft, prefix) if prefix else []
    is_somewhere = bool(draft.answers.keys() - draft.spec.lacking - set(lacking))
    if is_somewhere:
        # A host that joins or answers later was not asked, so its agent looks at the start.
        draft.spec.python_environment = prefix
    if not lacking:
        return
    missing = f"the active environment {prefix} is missing"
    fact = f"The active environment {prefix} is missing on {name_hosts(lacking)}"
    if is_somewhere:
        draft.warn("env", f"{fact}, so the job will run elsewhere.")
        draft.missing = dict.fromkeys(lacking, missing) | draft.missing
        draft.spec.lacking |= frozenset(lacking)
    else:
        draft.warn("env", f"{fact}; another Python will be used.")


def _hosts_without(draft: Draft, prefix: str) -> list[str]:
    lacking = {host for host, answer in draft.answers.items() if prefix in answer.missing_folders}
    # The place of the program also tells an incomplete environment, and older agents report it.
    program = draft.spec.request.cmd[0]
    paths = {host: a.program_path for host, a in draft.answers.items() if a.program_path}
    outside = {h for h, path in paths.items() if not path.startswith(prefix.rstrip("/") + "/")}
    if "/" not in program and (len(outside) < len(paths) or program.startswith("python")):
        lacking |= outside
    return sorted(lacking)
