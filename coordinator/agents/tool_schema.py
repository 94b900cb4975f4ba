"""A function's JSON schema, from its type hints and Google-style docstring.

It must equal that of transformers' get_json_schema, the order of keys included: it becomes part of
the prompt.
"""

from __future__ import annotations

import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

from user_code import UserError

Schema = dict[str, Any]

SCALARS = {int: "integer", float: "number", str: "string", bool: "boolean", type(None): "null"}
CONTAINERS = {list: "array", tuple: "array", dict: "object"}
ARGUMENT = re.compile(r"([ \t]*)(\w+)(?:[ \t]*\([^()]*\))?:(.*)")
CHOICES = re.compile(r"\(choices:\s*(.*?)\)\s*$", re.IGNORECASE)


def choice_schema(values: Sequence[Any]) -> Schema:
    if not values or any(type(value) not in SCALARS for value in values):
        raise TypeError(f"{list(values)} are not choices that JSON can write")
    names = list(dict.fromkeys(SCALARS[type(value)] for value in values))
    return {"type": names if len(names) > 1 else names[0], "enum": list(values)}


def union_schema(members: Sequence[Any]) -> Schema:
    schemas = [hint_schema(member) for member in members if member is not type(None)]
    if len(schemas) == 1:
        schema = schemas[0]
    elif all(list(one) == ["type"] and isinstance(one["type"], str) for one in schemas):
        names = sorted({one["type"] for one in schemas})
        schema = {"type": names if len(names) > 1 else names[0]}
    else:
        schema = {"anyOf": schemas}
    return {**schema, "nullable": True} if type(None) in members else schema


def hint_schema(hint: Any) -> Schema:
    """Raises TypeError for a hint that has none."""
    origin, members = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is Any:
        return {}
    if origin in (typing.Union, getattr(types, "UnionType", typing.Union)):
        return union_schema(members)
    if origin is typing.Literal:
        return choice_schema(members)
    if isinstance(origin, enum.EnumMeta):
        return choice_schema([member.value for member in typing.cast(Any, origin)])
    if origin in SCALARS:
        return {"type": SCALARS[origin]}
    if origin in CONTAINERS and not members:
        return {"type": CONTAINERS[origin]}
    if origin is list:
        return {"type": "array", "items": hint_schema(members[0])}
    if origin is dict and len(members) == 2:
        return {"type": "object", "additionalProperties": hint_schema(members[1])}
    if origin is tuple and len(members) > 1 and ... not in members:
        return {"type": "array", "prefixItems": [hint_schema(member) for member in members]}
    raise TypeError(f"JSON has no form for {hint!r}")


def before(text: str, *headings: str) -> str:
    return re.split("|".join(headings), text, maxsplit=1)[0]


def argument_texts(docstring: str) -> dict[str, str]:
    """A line continues the argument above it, unless it names one and is indented no further."""
    heading = re.search(r"\n\s*Args:\n", docstring)
    block = before(docstring[heading.end() :], "Returns:", "Raises:") if heading else ""
    pieces: dict[str, list[str]] = {}
    name, indent = "", 0
    for line in block.split("\n"):
        match = ARGUMENT.fullmatch(line)
        if match and (not name or len(match[1]) <= indent):
            indent, name = len(match[1]), match[2]
            pieces[name] = [match[3].strip()]
        elif name:
            pieces[name].append(line.strip())
    return {name: " ".join(filter(None, lines)) for name, lines in pieces.items()}


def argument_schema(hint: Any, text: str) -> Schema:
    schema = hint_schema(hint)
    if choices := CHOICES.search(text):
        values = json.loads(choices[1])
        schema["enum"] = [value.strip() if isinstance(value, str) else value for value in values]
        text = text[: choices.start()].strip()
    return {**schema, "description": text}


def return_schema(hints: dict[str, Any], docstring: str) -> Schema:
    try:
        schema = hint_schema(hints["return"])
    except (KeyError, TypeError):
        return {}
    if heading := re.search(r"\n\s*Returns:\n", docstring):
        schema["description"] = before(docstring[heading.end() :], "Raises:").strip()
    return {"return": schema}


def function_schema(function: Callable[..., Any]) -> Schema:
    name = getattr(function, "__name__", "operation")
    docstring = (inspect.getdoc(function) or "").strip()
    if not docstring:
        raise UserError(f"the tool {name} has no docstring", "the model is told what it says")
    hints, texts = typing.get_type_hints(function), argument_texts(docstring)
    parameters = inspect.signature(function).parameters
    for parameter in parameters:
        if parameter not in hints or parameter not in texts:
            lacks = "description" if parameter in hints else "type hint"
            raise UserError(
                f"the tool {name} has no {lacks} for {parameter}",
                f'give it a type hint, and a line "{parameter}: ..." under Args: in the docstring',
            )
    try:
        properties = {
            key: argument_schema(hint, texts[key])
            for key, hint in hints.items()
            if key in parameters
        }
    except (TypeError, ValueError) as failure:
        raise UserError(
            f"the tool {name}: {failure}",
            "use numbers, str, bool, Literal and Enum, and lists, tuples, dicts and unions of them",
        ) from None
    required = [key for key, one in parameters.items() if one.default is one.empty]
    arguments = {"type": "object", "properties": properties}
    return {
        "type": "function",
        "function": {
            "name": name,
            "description": before(docstring, "Args:", "Returns:", "Raises:").strip(),
            "parameters": {**arguments, "required": required} if required else arguments,
            **return_schema(hints, docstring),
        },
    }
