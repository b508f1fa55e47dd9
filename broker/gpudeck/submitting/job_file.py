"""Reads a job's request from a TOML file, for `--config` in the command, the form and MCP.

The keys are the fields of a request. An option's value is read as the same text after its flag
would be, so both get the same checks and messages.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpudeck import limits
from gpudeck.config import ConfigFile
from gpudeck.errors import GpudeckError, Refused, did_you_mean
from gpudeck.submitting import options
from gpudeck.submitting.environment import full_path
from gpudeck.submitting.options import OPTIONS, Given, Option

_KEYS = {"cmd", "cwd", "env", "files", "snapshot", *(o.field.split(".")[0] for o in OPTIONS)}
_FIELD_OF_FLAG = {option.name: option.field for option in OPTIONS}
_ARRAY_FIELDS = ("count", "sweep", "sweep_mode")
# In a file, a bare number is in the unit that the field's name gives.
_KINDS_WITH_UNITS = (options.SIZE, options.VRAM, options.DURATION)


@dataclass(frozen=True)
class JobFile:
    """What a job file asks for: fields of a request, and the files to send with it."""

    fields: dict[str, Any] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    """As for `--file`: SRC[:DEST]."""
    snapshot: bool = False

    def under(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the file's fields with `given` laid over them; tables are merged key by key."""
        replaced = _ARRAY_FIELDS if given.get("count") or given.get("sweep") else ()
        merged = {name: value for name, value in self.fields.items() if name not in replaced}
        for name, value in given.items():
            is_merged = name in ("env", "requires") and isinstance(value, dict)
            merged[name] = merged.get(name, {}) | value if is_merged else value
        return merged


def read_job_file(typed_path: str) -> JobFile:
    """Read and check a job file. An error names the file, and the line if there is one."""
    path = Path(typed_path).expanduser()
    config = ConfigFile.parse(_checked_file(path))
    for key in config.values:
        if key not in _KEYS:
            meant = _FIELD_OF_FLAG.get(key.lstrip("-").replace("-", "_"))
            hint = f"; write {meant}" if meant else did_you_mean(key, _KEYS)
            raise config.fault([key], f"has no field {key!r}{hint}.")
    fields = dict(config.values)
    snapshot = fields.pop("snapshot", False)
    if not isinstance(snapshot, bool):
        raise config.fault(["snapshot"], "snapshot must be true or false.")
    files = fields.pop("files") if isinstance(fields.get("files"), list) else []
    if not all(isinstance(name, str) for name in files):
        raise config.fault(["files"], 'files must be a list like ["train.py", "data:input"].')
    try:
        return JobFile(_read_fields(fields), files, snapshot)
    except Refused as refusal:
        keys = (refusal.problems[0].field or "").split(".")
        raise config.fault(keys, str(refusal)) from None


def _checked_file(path: Path) -> Path:
    try:
        size = path.stat().st_size
    except OSError as error:
        raise GpudeckError(f"Cannot read {path}: {error.strerror}.") from None
    if not path.is_file():
        raise GpudeckError(f"{path} is not a regular file; name a TOML file.")
    if size > limits.JOB_FILE_BYTES:
        raise GpudeckError(f"{path} is over 1 MiB, which is too large for a job file.")
    return path


def _read_fields(values: dict[str, Any]) -> dict[str, Any]:
    """Turn a file's values into valid fields of a request, or raise `Refused`."""
    if not isinstance(values.get("requires", {}), dict):
        return _validated(values)
    typed = {o.field: _as_typed(o, options.value_in(values, o.field)) for o in OPTIONS}
    fields = dict(values)
    for name, value in options.read_options(typed).items():
        fields[name] = fields[name] | value if name == "requires" else value
    if isinstance(fields.get("cwd"), str):
        fields["cwd"] = full_path(fields["cwd"]) if fields["cwd"] else None
    if isinstance(fields.get("env"), dict):
        fields["env"] = {name: _number_as_text(value) for name, value in fields["env"].items()}
    if isinstance(fields.get("cmd"), list):
        fields["cmd"] = [_number_as_text(word) for word in fields["cmd"]]
    return _validated(fields)


def _validated(fields: dict[str, Any]) -> dict[str, Any]:
    from gpudeck.models.request import JobRequest
    from gpudeck.models.validation import validated

    validated(JobRequest, {"cmd": ["true"]} | fields)  # the command may come from elsewhere
    return fields


def _as_typed(option: Option, value: Any) -> Given:
    """Return a value as typed after its flag, or None if the request takes the value unchanged."""
    if option.is_switch or (option.kind in _KINDS_WITH_UNITS and not isinstance(value, str)):
        return None
    words = value if isinstance(value, list) and option.kind.repeats else [value]
    texts = [_number_as_text(word) for word in words]
    return texts if all(isinstance(text, str) for text in texts) else None


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value
