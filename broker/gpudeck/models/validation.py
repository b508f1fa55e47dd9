"""Turns pydantic's errors into plain sentences, which never repeat a value that may be a secret."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from gpudeck.errors import Refused, did_you_mean
from gpudeck.models.base import Problem

M = TypeVar("M", bound=BaseModel)

_MOST_SHOWN = 20


def validated(model: type[M], data: Any) -> M:
    """Build a model from data, or raise `Refused` with every fault at once."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise refusal(problems_of(model, error)) from None


def refusal(problems: Sequence[Problem]) -> Refused:
    """Make the error for a request that has these problems."""
    errors = (problem.message for problem in problems if problem.severity == "error")
    return Refused(" ".join(errors), 422, problems)


def problems_of(model: type[BaseModel], error: ValidationError) -> list[Problem]:
    """Return one problem for each field that is wrong."""
    by_field: dict[str, Problem] = {}
    for fault in error.errors(include_url=False, include_input=False)[:_MOST_SHOWN]:
        field = ".".join(field_path(fault))
        # A union fails once for each of its arms; the first says enough.
        by_field.setdefault(
            field, Problem(field=field or None, message=describe_fault(model, fault))
        )
    return list(by_field.values())


def field_path(fault: ErrorDetails) -> list[str]:
    """Return the names that lead to a fault, without the names of a union's members."""
    parts = [str(part)[:100] for part in fault["loc"]]
    if fault["type"] == "extra_forbidden":
        return parts
    return [part for part in parts if "[" not in part and part not in ("int", "str")]


def describe_fault(model: type[BaseModel], fault: ErrorDetails) -> str:
    """Word one fault, with a suggestion for a misspelt field."""
    path = field_path(fault)
    field = ".".join(path)
    if fault["type"] == "extra_forbidden":
        return f"There is no field {field!r}{did_you_mean(path[-1], _names(model, path[:-1]))}."
    if fault["type"] == "missing":
        return f"{field} is required."
    if fault["type"] == "model_type":
        return f"{field or 'The body'} must be an object of named fields."
    text = fault["msg"].removeprefix("Value error, ").replace(" after validation", "")
    if text.startswith(("Input should", "String should", "List should")):
        return f"{field} must {text.split(' ', 2)[2]}."
    return f"{field}: {text}." if field else f"{text[0].upper()}{text[1:]}."


def _names(model: type[BaseModel], path: Sequence[str]) -> Iterable[str]:
    for part in path:
        if part in model.model_fields:
            model = _model_in(model.model_fields[part].annotation) or model
    return model.model_fields


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
