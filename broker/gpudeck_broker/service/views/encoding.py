"""Views as JSON."""

from datetime import UTC, datetime
from typing import Any

import msgspec
from pydantic import BaseModel

View = dict[str, Any]


def _model(value: BaseModel) -> msgspec.Raw:
    return msgspec.Raw(value.model_dump_json())


encode = msgspec.json.Encoder(enc_hook=_model).encode


def moment(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds")
