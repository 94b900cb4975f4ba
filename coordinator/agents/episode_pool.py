"""Imports the user's code once, and runs each task in a worker that it forks.

So a tool that dies, or computes for ever, takes only its own task with it. A task is one episode,
or a prompt's episodes where a reward must see their environments together. Workers are used again.

The first line of output has the program's traits. After that each line of input is a task, which
gets one line of output at any later time, or else {"id", "cancel"}. agents.h has the fields.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import functools
import gc
import io
import json
import os
import selectors
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from episode_programs import Program, RewardFailure, load_program
from mcp_gateway import serve_gateway
from timed_calls import Caller, Runtime, in_thread
from turn_loops import Episode
from user_code import describe_failure, summarise, take_standard_streams

INTERPRETER_KEY = "episodes.interpreter"
TICK_SECONDS = 0.2  # a death closes no socket that the dead worker's own children still hold


def encode(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


class Worker:
    """The inside of a forked process."""

    def __init__(self, program: Program, connection: socket.socket) -> None:
        self.program, self.connection = program, connection
        self.runtime = Runtime()
        self.callers = [Caller(self.runtime)]
        self.traits: dict[str, Any] | None = None

    def run_episode(self, episode: Episode) -> None:
        try:
            self.program.run(episode)
        except BaseException as failure:
            episode.outcome = {"failure": summarise(failure)}

    def run_task(self, task: dict[str, Any]) -> dict[str, Any]:
        self.program.check_row(task["sample"]["row"])
        while len(self.callers) < len(task["api_keys"]):
            self.callers.append(Caller(self.runtime))
            in_thread(self.callers[-1].serve)
        episodes = [Episode(task, key, self.callers[i]) for i, key in enumerate(task["api_keys"])]
        for thread in [in_thread(self.run_episode, episode) for episode in episodes]:
            thread.join()
        if finished := [episode for episode in episodes if "failure" not in episode.outcome]:
            self.program.score(finished, self.callers[0])
        return {"episodes": [episode.outcome for episode in episodes]}

    def answer(self, task: dict[str, Any]) -> dict[str, Any]:
        """A task with no episodes asks for the traits, and is the pool's first."""
        if "api_keys" not in task:
            self.traits = self.program.open(self.callers[0])
            return self.traits
        if self.traits is None:
            try:
                with contextlib.redirect_stdout(io.StringIO()):  # verl's tools print their schemas
                    self.traits = self.program.open(self.callers[0])
            except BaseException as failure:
                return {"failure": summarise(failure)}
        return self.run_task(task)

    def answer_tasks(self) -> None:
        for line in self.connection.makefile("rb"):
            task = json.loads(line)
            try:
                answer = self.answer(task)
            except RewardFailure as failure:
                answer = describe_failure(failure.__cause__ or failure, INTERPRETER_KEY)
                answer["error"] = f'reward "{failure}": {answer["error"]}'
            except BaseException as failure:
                answer = describe_failure(failure, INTERPRETER_KEY)
            self.connection.sendall(encode({**answer, "has_hung": self.runtime.has_hung}))

    def serve(self) -> None:
        # Python's own generator is seeded anew after a fork, but these would all draw alike.
        for package, seed in (("numpy.random", "seed"), ("torch", "seed")):
            if package in sys.modules:
                getattr(sys.modules[package], seed)()
        in_thread(self.answer_tasks)
        self.callers[0].serve()


@dataclass
class Child:
    pid: int
    connection: socket.socket
    lifeline: int
    task: int | None = None  # the id of the one in hand
    unread: bytes = b""


def arm_lifeline(reading_end: int) -> None:
    """As in process.c: when the pool's end closes, the kernel kills this process's group."""
    os.setpgid(0, 0)
    fcntl.fcntl(reading_end, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(reading_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(reading_end, fcntl.F_SETFL, os.O_ASYNC)


def describe_end(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code >= 0:
        return f"its process exited with status {code}"
    return f"its process was killed by signal {-code} ({signal.strsignal(-code)})"


class Pool:
    """It has one thread, and runs none of the user's code after the imports."""

    def __init__(self, setup: dict[str, Any]) -> None:
        self.setup = setup
        self.requests, self.replies = take_standard_streams()
        self.unread = bytearray()
        self.selector = selectors.PollSelector()
        self.children: dict[int, Child] = {}
        self.idle: list[Child] = []
        self.servers = {i: tool["mcp"] for i, tool in enumerate(setup["tools"]) if tool["mcp"]}
        self.door, self.gateway_door = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.gateway: Child | None = None

    def reply(self, message: dict[str, Any]) -> None:
        with open(self.replies, "wb", closefd=False) as replies:
            replies.write(encode(message))

    def fork(self, serve: Callable[[socket.socket], Any]) -> Child:
        ours, theirs = socket.socketpair()
        reading_end, lifeline = os.pipe()
        pid = os.fork()
        if pid == 0:
            try:
                arm_lifeline(reading_end)
                for child in [*self.children.values(), Child(0, ours, lifeline)]:
                    child.connection.close()
                    os.close(child.lifeline)
                os.close(self.requests)
                os.close(self.replies)
                serve(theirs)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        theirs.close()
        os.close(reading_end)
        child = self.children[pid] = Child(pid, ours, lifeline)
        self.selector.register(
            ours, selectors.EVENT_READ, functools.partial(self.read_child, child)
        )
        return child

    def end_child(self, child: Child, status: int | None = None) -> None:
        """`status` is given if it has been reaped."""
        del self.children[child.pid]
        self.selector.unregister(child.connection)
        child.connection.close()
        if status is None:
            os.kill(child.pid, signal.SIGKILL)
            status = os.waitpid(child.pid, 0)[1]
        os.close(child.lifeline)
        if child in self.idle:
            self.idle.remove(child)
        if child.task is not None:
            self.reply({"id": child.task, "failure": describe_end(status)})
        if child is self.gateway:
            self.start_gateway()

    def start_gateway(self) -> None:
        self.gateway = self.fork(
            lambda _: asyncio.run(serve_gateway(self.gateway_door, self.servers))
        )

    def read_child(self, child: Child) -> None:
        if child.pid not in self.children:
            return
        data = b""
        with contextlib.suppress(ConnectionError):
            data = child.connection.recv(1 << 16)
        child.unread += data
        if not data:
            self.end_child(child)
        elif data.endswith(b"\n"):
            answer = json.loads(child.unread)
            self.reply({**answer, "id": child.task})
            child.task, child.unread = None, b""
            if answer["has_hung"] or "failure" in answer:
                self.end_child(child)
            else:
                self.idle.append(child)

    def start_task(self, program: Program, task: dict[str, Any]) -> None:
        try:
            child = (
                self.idle.pop()
                if self.idle
                else self.fork(lambda end: Worker(program, end).serve())
            )
        except OSError as failure:
            hint = "lower episodes.concurrency: each episode is a process"
            self.reply(
                {"id": task["id"], "error": f"cannot start a process: {failure}", "hint": hint}
            )
            return
        child.task = task["id"]
        with contextlib.suppress(ConnectionError):  # its end is noticed like any other
            child.connection.sendall(encode(task))

    def read_requests(self, program: Program) -> None:
        data = os.read(self.requests, 1 << 16)
        if not data:
            os._exit(0)
        self.unread += data
        if b"\n" not in data:
            return
        *lines, self.unread = self.unread.split(b"\n")
        for request in map(json.loads, lines):
            if "cancel" not in request:
                self.start_task(program, request)
                continue
            for child in [child for child in self.children.values() if child.task == request["id"]]:
                child.task = None
                self.end_child(child)

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self.children:
                    self.end_child(self.children[ended[0]], ended[1])

    def serve(self) -> None:
        try:
            program = load_program(self.setup, self.door)
        except BaseException as failure:
            self.reply(describe_failure(failure, INTERPRETER_KEY))
            return
        gc.freeze()  # or a worker's first collection copies every page that the imports have filled
        if self.servers:
            self.start_gateway()
        self.start_task(program, {"id": -1})
        read = functools.partial(self.read_requests, program)
        self.selector.register(self.requests, selectors.EVENT_READ, read)
        while True:
            for key, _ in self.selector.select(TICK_SECONDS):
                key.data()
            self.reap()


def main(setup: dict[str, Any]) -> None:
    Pool(setup).serve()
