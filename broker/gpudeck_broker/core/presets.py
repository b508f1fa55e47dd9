"""Works out a request's effective settings from projects and profiles, and shows the result.

Projects and profiles are presets in the broker's config.toml. Field by field, the request beats
its profile, which beats its project. `env` and `requires` are merged key by key.
"""

import fnmatch
import posixpath
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import Field, model_validator

from gpudeck.errors import did_you_mean
from gpudeck.models.base import Offer, Problem, StrictModel
from gpudeck.models.request import MASK, PARENT_FIELDS, JobOptions, JobRequest, Requires
from gpudeck_broker.core.environments import masked

RETRIES_FOR_RETRY_CODES = 3
"""The `max_retries` of a request that names `retry_codes` and no number of retries."""
FROM_FOLDER = "its folder"
"""The source of a project that was chosen by the job's folder."""

_ONLY_IN_A_REQUEST = {
    "cmd",
    "project",
    "count",
    "sweep",
    *PARENT_FIELDS,
    "files",
    "snapshot",
    "snapshot_root",
    "git_commit",
    "git_dirty",
    "slurm",
}
_SHOWN_FIELDS = frozenset(JobOptions.model_fields)
_SHOWN_IN_FULL = set(_SHOWN_FIELDS) - {"env", "files", "sweep"}


class JobDefaults(JobOptions, StrictModel):
    """The job options that a project or a profile sets."""

    cmd: list[str] = []

    @model_validator(mode="after")
    def _refuse_request_only_fields(self) -> Self:
        misplaced = self.model_fields_set & _ONLY_IN_A_REQUEST
        if misplaced:
            raise ValueError(f"{min(misplaced)} can be set only on a job, not in the config")
        return self


class Profile(JobDefaults):
    """A named set of job options, which a request or a project chooses with `profile`."""

    commands: list[str] = Field([], description="Glob patterns; a match suggests the profile.")


class Project(StrictModel):
    """A group of jobs that share a base priority, a GPU cap and default options."""

    priority: int = Field(0, ge=-1000, le=1000)
    folders: list[str] = []
    """A request that names no project belongs to this one if it runs under one of these."""
    max_gpus: int | None = Field(None, ge=0)
    members: list[str] | None = None
    """The users who may put jobs in the project. Unset: everyone."""
    defaults: JobDefaults = Field(default_factory=JobDefaults)


@dataclass
class ResolvedRequest:
    """A request with its project's and profile's settings applied."""

    request: JobRequest
    given: frozenset[str]
    """The fields that the user set."""
    priority: int
    sources: dict[str, str]
    """By field, where its value came from. A field that has its default is left out."""
    problems: list[Problem]


@dataclass(frozen=True)
class Presets:
    """The projects and profiles in the broker's config, by name."""

    projects: dict[str, Project] = field(default_factory=dict)
    profiles: dict[str, Profile] = field(default_factory=dict)

    def resolve(self, request: JobRequest) -> ResolvedRequest:
        """Apply a request's project and then its profile beneath the request's own fields."""
        given = frozenset(request.model_fields_set - {"dry_run", "local_warnings"})
        merged = _MergedOptions()
        project_name = self._project_name(request)
        project = self.projects.get(project_name or "")
        if project:
            merged.apply(project.defaults, f"project {project_name}")
        asked_profile = request.profile or merged.values.get("profile")
        profile_name = _configured_spelling(asked_profile, self.profiles)
        profile = self.profiles.get(profile_name or "")
        if profile:
            merged.apply(profile, f"profile {profile_name}")
        merged.apply(request, "request")

        values, sources = merged.values, merged.sources
        if project_name and not request.project:
            sources["project"] = FROM_FOLDER
        if values.get("retry_codes") and "max_retries" not in values:
            values["max_retries"] = RETRIES_FOR_RETRY_CODES
            sources["max_retries"] = "retry_codes"
        values.update(project=project_name, profile=profile_name, dry_run=False, local_warnings=[])
        request = request.model_copy(update=values)

        sources["priority"] = f"project {project_name} + priority_delta" if project else "request"
        priority = (project.priority if project else 0) + request.priority_delta
        return ResolvedRequest(request, given, priority, sources, self._check_names(request))

    def find_project(self, name: str | None) -> Project | None:
        """Return the configured project of that name, whatever its case."""
        return self.projects.get(_configured_spelling(name, self.projects) or "")

    def _project_name(self, request: JobRequest) -> str | None:
        """Return the project that a request names or, failing that, the one nearest its folder."""
        if request.project or not request.cwd:
            return _configured_spelling(request.project, self.projects)
        cwd = posixpath.normpath(request.cwd) + "/"
        matches = []
        for name, project in self.projects.items():
            for folder in project.folders:
                if cwd.startswith(folder.rstrip("/") + "/"):
                    matches.append((len(folder), name))
        if not matches:
            return None
        _, name = max(matches)
        return name

    def _check_names(self, request: JobRequest) -> list[Problem]:
        """Refuse an unknown profile, warn of a mistyped project, and suggest a fitting profile.

        A project need not be configured, so only a name close to a configured one is a problem.
        """
        problems = []
        project, profile = request.project, request.profile
        if project and project not in self.projects:
            hint = did_you_mean(project, self.projects)
            if hint:
                text = f"The project {project!r} is not in the broker's config{hint}."
                problems.append(Problem(field="project", message=text, severity="warning"))
        if profile and profile not in self.profiles:
            text = f"The broker has no profile {profile!r}{did_you_mean(profile, self.profiles)}."
            problems.append(Problem(field="profile", message=text))
        suggested = None if profile else self._profile_for_command(" ".join(request.cmd))
        if suggested:
            offer = Offer(label=f"Use the profile {suggested}", changes={"profile": suggested})
            text = f"Commands like this one usually use the profile {suggested!r}."
            problems.append(
                Problem(field="profile", message=text, severity="warning", offers=[offer])
            )
        return problems

    def _profile_for_command(self, command: str) -> str | None:
        for name, profile in self.profiles.items():
            if any(fnmatch.fnmatchcase(command, f"*{pattern}*") for pattern in profile.commands):
                return name
        return None


def redacted_request(request: JobRequest, names: Set[str] = _SHOWN_FIELDS) -> dict[str, Any]:
    """Return a request as any user may see it. Every answer that shows a request starts here.

    The values of variables and the contents of files are masked. A sweep's values are left out, as
    there may be 100,000. With `names`, only those fields and `env` are returned.
    """
    shown = request.model_dump(mode="json", include=_SHOWN_IN_FULL & names)
    shown["env"] = masked(request.env, MASK)
    if "files" in names:
        shown["files"] = dict.fromkeys(request.files, MASK)
    if "sweep" in names:
        shown["sweep"] = []
    return shown


@dataclass
class _MergedOptions:
    """Job options gathered from several layers, with the source of each value."""

    values: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)

    def apply(self, layer: JobOptions, source: str) -> None:
        """Put the fields that a layer sets over the earlier layers' fields."""
        if layer.gpus == 0 or layer.requires.gpu is False:
            self._drop_gpu_options()
        for name in layer.model_fields_set - {"commands", "dry_run"}:
            value = getattr(layer, name)
            earlier = self.values.get(name)
            if name == "env" and earlier:
                value = earlier | value
            elif isinstance(earlier, Requires):
                value = earlier.model_copy(update=value.model_dump(exclude_unset=True))
            self.values[name] = value
            self.sources[name] = source

    def _drop_gpu_options(self) -> None:
        """Undo every way in which an earlier layer asked for a GPU."""
        for name in self.values.keys() & {
            "gpus",
            "vram_gb",
            "exclusive",
            "gpu_vendor",
            "gpu_model",
        }:
            del self.values[name]
            del self.sources[name]
        if "requires" in self.values:
            self.values["requires"] = self.values["requires"].model_copy(update={"gpu": None})


def _configured_spelling(name: str | None, configured: dict[str, Any]) -> str | None:
    """Return the configured name that differs from `name` only in case, or else `name`."""
    if name is None or name in configured:
        return name
    return next((known for known in configured if known.casefold() == name.casefold()), name)
