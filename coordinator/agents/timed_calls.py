"""Calls users' functions, blocking or async, and gives up on those that take too long.

Each episode of a worker has one thread for its blocking calls, since objects such as SQLite's
connections belong to the thread that made them. The first episode's is the main thread, where
signals work. Coroutines share one loop, which lasts as long as the worker.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import faulthandler
import inspect
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any

# A call that holds the interpreter's lock, as 9**9**9 does, stops every thread and so cannot be
# given up on. This long after its time has run out, the worker prints where it is and exits.
GRACE_SECONDS = 5

Future = concurrent.futures.Future[Any]


def in_thread(function: Callable[..., Any], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


class Runtime:
    """What the episodes of one worker share."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.has_hung = False  # a call may still be running, so the worker must not be used again
        self.lock = threading.Lock()
        self.deadlines: dict[Future, float] = {}
        in_thread(self.loop.run_forever)

    def watch(self, future: Future, deadline: float | None) -> None:
        with self.lock:
            self.deadlines.pop(future, None)
            if deadline is not None:
                self.deadlines[future] = deadline
            if not self.deadlines:
                faulthandler.cancel_dump_traceback_later()
                return
            seconds = max(max(self.deadlines.values()) - time.monotonic(), 0)
            faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, exit=True, file=2)


async def settle(future: Future, awaitable: Awaitable[Any]) -> None:
    try:
        future.set_result(await awaitable)
    except BaseException as failure:  # sys.exit() too, which would stop the loop
        future.set_exception(failure)


class Caller:
    """One episode's way to call. Some thread must run `serve`."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.calls: queue.SimpleQueue[tuple[Future, Callable[[], Any]]] = queue.SimpleQueue()

    def serve(self) -> None:
        calls = self.calls
        while True:
            future, function = calls.get()
            try:
                result = function()
            except BaseException as failure:
                future.set_exception(failure)
                continue
            if inspect.isawaitable(result):
                asyncio.run_coroutine_threadsafe(settle(future, result), self.runtime.loop)
            else:
                future.set_result(result)

    def start(self, function: Callable[[], Any], seconds: float | None) -> Callable[[], Any]:
        """Returns a function that waits for the result, or raises what the call has raised."""
        future: Future = concurrent.futures.Future()
        deadline = None if seconds is None else time.monotonic() + seconds
        self.runtime.watch(future, deadline)
        self.calls.put((future, function))

        def wait() -> Any:
            left = None if deadline is None else max(deadline - time.monotonic(), 0)
            concurrent.futures.wait([future], left)
            self.runtime.watch(future, None)
            if future.done():
                return future.result()
            self.runtime.has_hung = True
            self.calls = queue.SimpleQueue()
            in_thread(self.serve)
            raise TimeoutError(f"no result within {seconds:g} seconds")

        return wait

    def call(self, function: Callable[[], Any], seconds: float | None) -> Any:
        return self.start(function, seconds)()
