"""A model's JSON schema in few words, and without the references that some clients refuse."""

from typing import Any

from pydantic import BaseModel

Schema = dict[str, Any]

# Far above any real request, and an error names them when they are passed.
_LARGE = 1000
_CEILINGS = ("maximum", "maxLength", "maxItems")
_NOISE = ("title", "minLength", "$defs")


def input_schema(model: type[BaseModel]) -> Schema:
    schema = model.model_json_schema()
    schema.pop("description", None)
    return _plain(schema, schema.get("$defs", {}))


def _plain(schema: Schema, definitions: Schema) -> Schema:
    schema = dict(schema)
    if options := schema.pop("anyOf", None):
        options = [_plain(each, definitions) for each in options if each != {"type": "null"}]
        schema = (options[0] if len(options) == 1 else {"anyOf": options}) | schema
    if reference := schema.pop("$ref", None):
        schema = definitions[reference.rpartition("/")[2]] | schema
    if "properties" in schema:
        fields = schema["properties"].items()
        schema["properties"] = {name: _plain(field, definitions) for name, field in fields}
    if "items" in schema:
        schema["items"] = _plain(schema["items"], definitions)
    return {key: value for key, value in schema.items() if not _says_little(key, value)}


def _says_little(key: str, value: Any) -> bool:
    if key == "default":
        return value in (None, [], {})
    return key in _NOISE or (key in _CEILINGS and value > _LARGE)
