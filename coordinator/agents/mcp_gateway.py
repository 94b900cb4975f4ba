"""The process that talks to MCP servers, through the official SDK, for all the workers.

A worker makes a pair of sockets for each request, and passes one of them to the gateway. The
request is a line of JSON, {"server"} to list a server's tools or {"server", "name", "arguments"} to
call one, and the answer is {"result"} or {"failure"}. Closing the socket cancels the request.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import json
import os
import socket
from typing import Any

MAX_REQUEST_BYTES = 1 << 26


def ask_gateway(door: socket.socket, request: dict[str, Any]) -> Any:
    ours, theirs = socket.socketpair()
    with ours, ours.makefile("rb") as answers:
        with theirs:
            socket.send_fds(door, [b"?"], [theirs.fileno()])
        ours.sendall(json.dumps(request).encode() + b"\n")
        answer = json.loads(answers.readline() or '{"failure": "the MCP client has died"}')
    if "failure" in answer:
        raise RuntimeError(answer["failure"])
    return answer["result"]


def first_cause(failure: BaseException) -> str:
    """The SDK's task groups wrap what has happened."""
    while getattr(failure, "exceptions", None):
        failure = failure.exceptions[0]  # type: ignore[attr-defined]
    return str(failure) or type(failure).__name__


class Server:
    """A connection to one server, which is made again after it has broken."""

    def __init__(self, words: list[str]) -> None:
        self.words = words
        self.client: asyncio.Future[Any] | None = None
        self.holder: asyncio.Task[None] | None = None
        self.tools: list[dict[str, Any]] | None = None  # as first listed, so every prompt is alike

    async def hold(self, client: asyncio.Future[Any]) -> None:
        """The SDK wants a connection opened and closed by one task."""
        sdk = importlib.import_module("mcp")
        command, *arguments = self.words
        try:
            target = command
            if not command.startswith(("http://", "https://")):
                target = sdk.StdioServerParameters(
                    command=command, args=arguments, env=dict(os.environ)
                )
            async with sdk.Client(target) as connected:
                client.set_result(connected)
                await asyncio.Event().wait()
        except Exception as failure:
            if not client.done():
                client.set_exception(RuntimeError(first_cause(failure)))
        finally:
            if self.client is client:
                self.client = None

    async def answer(self, request: dict[str, Any]) -> Any:
        if "name" not in request and self.tools is not None:
            return self.tools
        if self.client is None:
            self.client = asyncio.get_running_loop().create_future()
            self.holder = asyncio.create_task(self.hold(self.client))
        client, holder = self.client, self.holder
        connected = await asyncio.shield(client)
        errors = importlib.import_module("mcp.shared.exceptions")
        try:
            if "name" in request:
                return await call_tool(connected, request["name"], request["arguments"])
            self.tools = await list_tools(connected)
            return self.tools
        except (errors.ConnectionClosedError, errors.SessionNotFoundError):
            if self.client is client and holder:
                self.client = None
                holder.cancel()
            raise


async def list_tools(client: Any) -> list[dict[str, Any]]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return [
        {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
        for tool in tools
    ]


async def call_tool(client: Any, name: str, arguments: dict[str, Any]) -> str:
    result = await client.call_tool(name, arguments)
    texts = []
    for block in result.content:
        text = getattr(getattr(block, "resource", block), "text", getattr(block, "uri", None))
        if text is None:
            raise RuntimeError(f"the result holds {block.type} content, and only text can be read")
        texts.append(str(text))
    if not texts and result.structured_content is not None:
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    if result.is_error:
        raise RuntimeError("\n".join(texts))
    return "\n".join(texts)


async def answer_request(connection: socket.socket, servers: dict[int, Server]) -> None:
    reader, writer = await asyncio.open_connection(sock=connection, limit=MAX_REQUEST_BYTES)
    closed = None
    try:
        request = json.loads(await reader.readline())
        work = asyncio.ensure_future(servers[request["server"]].answer(request))
        closed = asyncio.ensure_future(reader.read())
        await asyncio.wait([work, closed], return_when=asyncio.FIRST_COMPLETED)
        work.cancel()
        answer = {"result": work.result()}
    except (Exception, asyncio.CancelledError) as failure:
        answer = {"failure": first_cause(failure)}
    with contextlib.suppress(ConnectionError):
        writer.write(json.dumps(answer).encode() + b"\n")
        await writer.drain()
    writer.close()
    if closed:
        closed.cancel()


async def serve_gateway(door: socket.socket, commands: dict[int, list[str]]) -> None:
    servers = {index: Server(words) for index, words in commands.items()}
    tasks = set()  # the loop holds them only weakly

    def admit() -> None:
        _, descriptors, _, _ = socket.recv_fds(door, 1, 1)
        task = asyncio.create_task(answer_request(socket.socket(fileno=descriptors[0]), servers))
        tasks.add(task)
        task.add_done_callback(tasks.discard)

    asyncio.get_running_loop().add_reader(door, admit)
    await asyncio.Event().wait()
