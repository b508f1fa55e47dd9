"""Faults and warnings on standard error, with each way out as the flags to type."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from gpudeck.models.base import Problem
from gpudeck.submitting.options import OPTIONS, equivalent_command
from gpudeck.submitting.shell import shell_command
from gpudeck_cli.terminal import say, warn


def say_problems(problems: Iterable[Problem]) -> None:
    for problem in problems:
        if problem.severity == "error":
            say(_in_flags(problem))
        else:
            warn(_in_flags(problem))
        flags = [(flags_for(offer.changes), offer.label) for offer in problem.offers]
        if any("cwd" in offer.changes for offer in problem.offers):
            flags.append(("--snapshot", "Send this git work tree along"))
        size = max((len(typed) for typed, _ in flags), default=0)
        for typed, label in flags:
            say(f"  {typed:{size}}  {label}", "cyan")


def _in_flags(problem: Problem) -> str:
    """A sentence that begins with a field's name or label begins with its flag instead."""
    for option in OPTIONS:
        if option.field == problem.field:
            names = rf"{re.escape(option.field)}(?=:| must)|{option.label}(?=:)"
            return re.sub(f"^(?:{names})", option.flag, problem.message)
    return problem.message


def flags_for(changes: Mapping[str, Any]) -> str:
    if "cmd" in changes and changes["cmd"] == shell_command(changes["cmd"][-1]):
        return "--shell"
    extra = []
    if changes.get("snapshot"):
        extra.append("--snapshot")
    elif "cwd" in changes:
        extra += ["--cwd", changes["cwd"]] if changes["cwd"] else ["--no-cwd"]
    if "env" in changes and not changes["env"]:
        extra.append("--no-env")
    return equivalent_command(changes, (), extra).removeprefix("gpudeck").strip()
