"""Keeps a queued job small in memory, by sharing the values that many specs have in common.

A fresh request has its own copy of every default, and of texts such as its folder. Together they
take several times the memory of the rest of the job. Sharing is safe because nothing changes the
values of an accepted request in place.
"""

from collections.abc import Hashable, Mapping
from copy import copy
from functools import lru_cache
from typing import Any, TypeVar, cast

from gpudeck.models.request import JobRequest
from gpudeck_broker.core.model import Spec

T = TypeVar("T", bound=Hashable)

# A longer text is not shared, so that the cache keeps little memory after its jobs have gone.
_MAX_SHARED_CHARS = 8000
# `Spec.given` says which fields were set, so a request need not keep a set of its own.
_EMPTY_STATE: dict[str, Any] = {
    "__pydantic_fields_set__": set(),
    "__pydantic_extra__": None,
    "__pydantic_private__": None,
}

DEFAULT_REQUEST = JobRequest.model_construct(cmd=[])
"""Has the default of every field, and no command."""


class _SparseRequest(JobRequest):
    """A request that stores only the fields that differ from their defaults.

    A request has some 80 fields, of which few are set. The defaults are attributes of this class,
    and Python looks in the class for whatever the instance lacks. So `request.cpus` works as usual,
    whether or not the user set it.

    Pydantic's methods that take a whole request read only the instance, and would miss the
    defaults. Each of those that the broker uses therefore works on a full copy. Make one with
    `copy` before using any other, such as iteration over the fields.
    """

    def __copy__(self) -> Any:
        """Return an ordinary `JobRequest` with every field. `model_copy` calls this too."""
        return DEFAULT_REQUEST.model_copy(update=vars(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JobRequest) and vars(copy(self)) == vars(copy(other))

    def model_dump(self, **options: Any) -> dict[str, Any]:
        return copy(self).model_dump(**options)

    def model_dump_json(self, **options: Any) -> str:
        return copy(self).model_dump_json(**options)


# Set after the class is made, since pydantic takes defaults out of the body of a class.
for _name, _default in DEFAULT_REQUEST:
    setattr(_SparseRequest, _name, _default)


def compact(spec: Spec) -> None:
    """Replace the values of a spec with equal ones that other specs share."""
    spec.request = compact_request(changed_fields(spec.request))
    spec.given = shared(spec.given)
    spec.lacking = shared(spec.lacking)


def changed_fields(request: JobRequest) -> dict[str, Any]:
    """Return the fields of a request that differ from their defaults, and always its `env`."""
    defaults = vars(DEFAULT_REQUEST)
    return {
        name: value
        for name, value in vars(request).items()
        if name == "env" or (value is not defaults[name] and value != defaults[name])
    }


def compact_request(fields: Mapping[str, Any]) -> JobRequest:
    """Build a request from the values that are not defaults, without validating them."""
    # Made as pickle would make it, since `model_construct` would store every default again.
    request = _SparseRequest.__new__(_SparseRequest)
    values = {name: _shared_value(name, value) for name, value in fields.items()}
    request.__setstate__(_EMPTY_STATE | {"__dict__": values})
    return request


def shared(value: T) -> T:
    """Return an equal value that was seen lately, or else `value` itself."""
    return cast(T, _first_seen(value))


@lru_cache(maxsize=2048, typed=True)
def _first_seen(value: Hashable) -> Hashable:
    return value


@lru_cache(maxsize=64)
def _shared_names(names: tuple[str, ...]) -> list[str]:
    return list(names)


@lru_cache(maxsize=64)
def _shared_limits(limits: tuple[tuple[str, int], ...]) -> dict[str, int]:
    return dict(limits)


def _shared_value(name: str, value: Any) -> Any:
    if type(value) is str:
        return _shared_text(value)
    if name == "cmd":
        return list(map(_shared_text, value))
    if name == "literal_env":
        return _shared_names(tuple(value))
    if name == "rlimits":
        return _shared_limits(tuple(value.items()))
    return value


def _shared_text(text: str) -> Hashable:
    return _first_seen(text) if len(text) <= _MAX_SHARED_CHARS else text
