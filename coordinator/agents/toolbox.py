"""TRL's functions, verl's classes and MCP's servers, all as one kind of tool."""

from __future__ import annotations

import functools
import importlib
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from bridge import is_async
from mcp_gateway import ask_gateway
from tool_schema import Schema, function_schema
from user_code import UserError, load_function

MAX_RESULT_CHARACTERS = 1_000_000


@dataclass
class Tool:
    schema: Schema
    # Takes the call's arguments, and the episode as verl's `agent_data`.
    run: Callable[[dict[str, Any], SimpleNamespace], Any]
    is_async: bool
    timeout_seconds: float

    @property
    def name(self) -> str:
        return str(self.schema["function"]["name"])


def function_tool(function: Callable[..., Any], seconds: float) -> Tool:
    schema = function_schema(function)
    return Tool(schema, lambda arguments, _: function(**arguments), is_async(function), seconds)


async def run_verl_tool(tool: Any, arguments: dict[str, Any], episode: SimpleNamespace) -> str:
    """As ToolAgentLoop._call_tool does."""
    create_kwargs = (episode.tools_kwargs.get(tool.name) or {}).get("create_kwargs") or {}
    instance, _ = await tool.create(create_kwargs=create_kwargs)
    try:
        response, reward, _ = await tool.execute(instance, arguments, agent_data=episode)
    finally:
        await tool.release(instance)
    if response.image or response.video:
        raise ValueError("the result holds an image or a video, and only text can be read")
    if reward is not None:
        episode.tool_rewards.append(reward)
    return response.text or ""


def verl_tools(path: str, seconds: float) -> list[Tool]:
    made = importlib.import_module("verl.tools.tool_registry").initialize_tools_from_config(path)
    return [
        Tool(
            tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True),
            functools.partial(run_verl_tool, tool),
            True,
            seconds,
        )
        for tool in made
    ]


def mcp_tools(door: socket.socket, server: int, seconds: float) -> list[Tool]:
    def run(name: str, arguments: dict[str, Any], _: SimpleNamespace) -> Any:
        return ask_gateway(door, {"server": server, "name": name, "arguments": arguments})

    try:
        functions = ask_gateway(door, {"server": server})
    except RuntimeError as failure:
        raise UserError(
            f"tools.{server}: the MCP server does not list its tools: {failure}",
            "check its command or address; what it has written is above",
        ) from None
    return [
        Tool(
            {"type": "function", "function": one},
            functools.partial(run, one["name"]),
            False,
            seconds,
        )
        for one in functions
    ]


def import_tools(
    entry: dict[str, Any], index: int, door: socket.socket
) -> Callable[[], list[Tool]]:
    """Does the slow imports of an item of `tools`. A worker calls the result to make its own."""
    seconds = entry["timeout_seconds"]
    if entry["python"]:
        tool = function_tool(load_function(entry["python"]), seconds)
        return lambda: [tool]
    if entry["verl"]:
        if not os.path.isfile(entry["verl"]):
            raise UserError(
                f"there is no file {entry['verl']}", "a relative path starts at run.json's folder"
            )
        sys.path += [os.getcwd(), os.path.dirname(entry["verl"])]
        importlib.import_module("verl.tools.tool_registry")
        return functools.partial(verl_tools, entry["verl"], seconds)
    if not hasattr(importlib.import_module("mcp"), "Client"):
        raise UserError("the package mcp is older than 2.0", "pip install --upgrade mcp")
    return functools.partial(mcp_tools, door, index, seconds)


def by_name(tools: list[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if named.setdefault(tool.name, tool) is not tool:
            raise UserError(f"two tools are called {tool.name}", "rename one")
    return named


def result_text(result: Any) -> str:
    """What the model reads. A list of content blocks gives their texts, and all else its str()."""
    is_blocks = isinstance(result, list) and all(isinstance(part, dict) for part in result)
    kinds = {part.get("type") for part in result} if is_blocks else set()
    if "image" in kinds:
        raise ValueError("the result holds an image, and only text can be read")
    text = "".join(part["text"] for part in result) if kinds == {"text"} else str(result)
    if len(text) > MAX_RESULT_CHARACTERS:
        raise ValueError(
            f"the result has {len(text):,} characters, and the limit is {MAX_RESULT_CHARACTERS:,}"
        )
    return text.encode(errors="replace").decode().replace("\0", "?")
