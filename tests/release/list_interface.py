"""Prints every name that programs can rely on in the installed gpudeck, one to a line.

It runs under each release as well as under the checkout, so it looks from outside: at `--help`, the
OpenAPI schema, the MCP server and the public package. It needs GPUDECK_URL and GPUDECK_TOKEN. Its
arguments name the models of config.toml's tables, as TABLE=MODULE:CLASS.
"""

import asyncio
import enum
import inspect
import os
import pkgutil
import re
import subprocess
import sys

import httpx
import mcp
from pydantic import BaseModel, TypeAdapter

import gpudeck

GPUDECK = [sys.executable, "-m", "gpudeck_cli"]


def commands(*words):
    unwrapped = os.environ | {"COLUMNS": "10000"}
    text = subprocess.check_output([*GPUDECK, *words, "--help"], text=True, env=unwrapped)
    text = text.partition("\nexamples:")[0]
    name = " ".join(["gpudeck", *words])
    yield f"command {name}"
    declared = re.findall(r"^  (-\S.*?)(?:  |$)", text, re.MULTILINE)
    for declaration in declared + re.findall(r"The opposite is (\S+)", text):
        yield from (f"flag {name} {flag}" for flag in re.findall(r"(?<!\S)-[\w-]+", declaration))
    indent = "    " if words else "  "
    for command in re.findall(rf"^{indent}([a-z][a-z-]*)  +[A-Z]", text, re.MULTILINE):
        yield from commands(*words, command)


def fields(schema, root, place, within=()):
    """Each property and each allowed value, by its path. The names of models do not count."""
    if reference := schema.get("$ref"):
        target = root
        for part in reference.split("/")[1:]:
            target = target[part]
        if reference not in within:
            yield from fields(target, root, place, (*within, reference))
    for value in schema.get("enum", []):
        if value is not None:
            yield f"{place} = {value}"
    for name, inner in schema.get("properties", {}).items():
        yield f"{place}.{name}"
        yield from fields(inner, root, f"{place}.{name}", within)
    others = [other for key in ("anyOf", "oneOf", "allOf") for other in schema.get(key, [])]
    for inner in (schema.get("items"), schema.get("additionalProperties"), *others):
        if isinstance(inner, dict):
            yield from fields(inner, root, place, within)


def routes():
    headers = {"Authorization": f"Bearer {os.environ['GPUDECK_TOKEN']}"}
    root = httpx.get(f"{os.environ['GPUDECK_URL']}/openapi.json", headers=headers).json()
    for path, operations in root["paths"].items():
        for method, operation in operations.items():
            name = f"route {method.upper()} {path}"
            yield name
            for parameter in operation.get("parameters", []):
                yield f"{name} {parameter['in']} {parameter['name']}"
            answers = [r for code, r in operation["responses"].items() if code.startswith("2")]
            parts = [("body", operation.get("requestBody", {})), *(("answer", r) for r in answers)]
            for role, part in parts:
                for content in part.get("content", {}).values():
                    yield from fields(content.get("schema", {}), root, f"{name} {role}")


async def mcp_tools():
    server = mcp.StdioServerParameters(
        command=GPUDECK[0], args=[*GPUDECK[1:], "mcp"], env=os.environ
    )
    async with mcp.Client(server) as client:
        tools = (await client.list_tools()).tools
    names = [f"tool {tool.name}" for tool in tools]
    for tool in tools:
        names += fields(tool.input_schema, tool.input_schema, f"tool {tool.name}")
    return names


def config_keys(tables):
    for table, _, model in (argument.partition("=") for argument in tables):
        schema = TypeAdapter(pkgutil.resolve_name(model)).json_schema()
        yield from fields(schema, schema, f"config {table}")


def python_names():
    for name in gpudeck.__all__:
        yield f"python {name}"
        item = getattr(gpudeck, name)
        if not inspect.isclass(item):
            continue
        if issubclass(item, BaseModel):
            schema = item.model_json_schema()
            yield from fields(schema, schema, f"python {name}")
        elif not issubclass(item, enum.Enum | Exception) or "__init__" in vars(item):
            yield from arguments(item, f"python {name}")
        inherited = {*dir(BaseModel), *dir(str), *dir(Exception)}
        for member in (each for each in dir(item) if each[0] != "_" and each not in inherited):
            yield f"python {name}.{member}"
            if inspect.isfunction(method := getattr(item, member, None)):
                yield from arguments(method, f"python {name}.{member}")


def arguments(function, place):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        yield f"{place}({parameter.name})"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{place}({parameter.name}) at {position}"
        if parameter.default is not parameter.empty:
            yield f"{place}({parameter.name}) is optional"


if __name__ == "__main__":
    listed = [*commands(), *routes(), *asyncio.run(mcp_tools()), *python_names()]
    print("\n".join([*listed, *config_keys(sys.argv[1:])]))
