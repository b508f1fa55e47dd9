"""Projects and profiles: the settings in config.toml that lie under a request.

A request as others may see it. Every answer that shows one starts here.
"""

import fnmatch
import posixpath
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import Field, model_validator

from gpudeck.errors import did_you_mean
from gpudeck.models.base import Offer, Problem, StrictModel
from gpudeck.models.request import MASK, JobOptions, JobRequest, Requires

RETRIES_FOR_RETRY_CODES = 3

_ONLY_IN_A_REQUEST = {
    *("cmd", "project", "count", "sweep", "depends_on", "files"),
    *("snapshot", "snapshot_root", "git_commit", "git_dirty"),
}


class Defaults(JobOptions, StrictModel):
    cmd: list[str] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if misplaced := self.model_fields_set & _ONLY_IN_A_REQUEST:
            raise ValueError(f"{min(misplaced)} can only be given with a job")
        return self


class Profile(Defaults):
    commands: list[str] = Field([], description="Glob patterns; a match suggests the profile.")


class Project(StrictModel):
    priority: int = Field(0, ge=-1000, le=1000)
    folders: list[str] = []
    max_gpus: int | None = Field(None, ge=0)
    defaults: Defaults = Field(default_factory=Defaults)


@dataclass
class Resolved:
    request: JobRequest
    given: frozenset[str]
    priority: int
    sources: dict[str, str]
    problems: list[Problem]


@dataclass(frozen=True)
class Presets:
    projects: dict[str, Project] = field(default_factory=dict)
    profiles: dict[str, Profile] = field(default_factory=dict)

    def resolve(self, request: JobRequest) -> Resolved:
        """Field by field, the request beats its profile, which beats its project."""
        given = frozenset(request.model_fields_set - {"dry_run", "local_warnings"})
        values: dict[str, Any] = {}
        sources: dict[str, str] = {}
        problems: list[Problem] = []
        project_name = self._project_of(request)
        project = self.projects.get(project_name or "")
        if project:
            _lay(values, sources, project.defaults, f"project {project_name}")
        profile_name = _spelling(request.profile or values.get("profile"), self.profiles)
        if profile := self.profiles.get(profile_name or ""):
            _lay(values, sources, profile, f"profile {profile_name}")
        _lay(values, sources, request, "request")
        if project_name and not request.project:
            sources["project"] = "its folder"
        if values.get("retry_codes") and "max_retries" not in values:
            values["max_retries"], sources["max_retries"] = RETRIES_FOR_RETRY_CODES, "retry_codes"
        values |= {"project": project_name, "profile": profile_name, "dry_run": False}
        values["local_warnings"] = []
        request = request.model_copy(update=values)
        problems += self._name_problems(request)
        sources["priority"] = f"project {project_name} + priority_delta" if project else "request"
        priority = (project.priority if project else 0) + request.priority_delta
        return Resolved(request, given, priority, sources, problems)

    def _project_of(self, request: JobRequest) -> str | None:
        if request.project or not request.cwd:
            return _spelling(request.project, self.projects)
        cwd = posixpath.normpath(request.cwd) + "/"
        matches = [
            (len(folder), name)
            for name, project in self.projects.items()
            for folder in project.folders
            if cwd.startswith(folder.rstrip("/") + "/")
        ]
        return max(matches)[1] if matches else None

    def _name_problems(self, request: JobRequest) -> list[Problem]:
        problems = []
        project, profile = request.project, request.profile
        if (
            project
            and project not in self.projects
            and (hint := did_you_mean(project, self.projects))
        ):
            text = f"The project {project!r} is not in the broker's config{hint}."
            problems.append(Problem(field="project", message=text, severity="warning"))
        if profile and profile not in self.profiles:
            text = f"The broker has no profile {profile!r}{did_you_mean(profile, self.profiles)}."
            problems.append(Problem(field="profile", message=text))
        if not profile and (name := self._suggested(" ".join(request.cmd))):
            offer = Offer(label=f"Use the profile {name}", changes={"profile": name})
            text = f"Commands like this one usually use the profile {name!r}."
            problems.append(
                Problem(field="profile", message=text, severity="warning", offers=[offer])
            )
        return problems

    def _suggested(self, command: str) -> str | None:
        for name, profile in self.profiles.items():
            if any(fnmatch.fnmatchcase(command, f"*{pattern}*") for pattern in profile.commands):
                return name
        return None


def _spelling(name: str | None, configured: dict[str, Any]) -> str | None:
    if name is None or name in configured:
        return name
    return next((known for known in configured if known.casefold() == name.casefold()), name)


def _lay(values: dict[str, Any], sources: dict[str, str], layer: JobOptions, source: str) -> None:
    if layer.gpus == 0 or layer.requires.gpu is False:
        _drop_cards(values, sources)
    for name in layer.model_fields_set - {"commands", "dry_run"}:
        value, below = getattr(layer, name), values.get(name)
        if name == "env" and below:
            value = below | value
        elif isinstance(below, Requires):
            value = below.model_copy(update=value.model_dump(exclude_unset=True))
        values[name], sources[name] = value, source


def _drop_cards(values: dict[str, Any], sources: dict[str, str]) -> None:
    """Asking for no GPU undoes every way in which a layer below asked for one."""
    for name in values.keys() & {"gpus", "vram_gb", "exclusive"}:
        del values[name], sources[name]
    if "requires" in values:
        values["requires"] = values["requires"].model_copy(update={"gpu": None})


_FIELDS = set(JobOptions.model_fields) - {"env", "files", "sweep"}


def shown_request(request: JobRequest) -> dict[str, Any]:
    """A sweep's values are left out, as there may be 100,000."""
    shown = request.model_dump(mode="json", include=_FIELDS)
    masked = {"env": dict.fromkeys(request.env, MASK), "files": dict.fromkeys(request.files, MASK)}
    return shown | masked | {"sweep": []}
