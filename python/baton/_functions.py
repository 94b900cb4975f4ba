"""Hands functions and classes to the engine's Python processes, by value if they have no module.

All of a job's go into one pickle, so those that share globals here share them there. A module of a
fixed name loads it: a resumed job knows code by that name, and so takes code that has been mended.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import linecache
import marshal
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Iterator
from typing import IO, Any

import cloudpickle  # type: ignore[import-untyped, import-not-found, unused-ignore]

from ._errors import Error
from ._inputs import Inputs

MODULE_FILE = "baton_functions.py"
MODULE_SOURCE = '''"""Written by baton.train: loads the functions and classes that it was given."""

def _load():
    import linecache, pathlib, pickle, sys

    sys.path[:0] = {path!r}
    with open(pathlib.Path(__file__).with_name({pickle!r}), "rb") as file:
        functions = pickle.load(file)
        linecache.cache.update(pickle.load(file))
    return functions

globals().update(_load())
'''


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the cells that the functions come from, and resolves their annotations meanwhile."""

    def __init__(self, file: IO[bytes], restore: contextlib.ExitStack) -> None:
        super().__init__(file)
        self.restore = restore
        self.cells: dict[str, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle's own way drops the file's name
            if value.co_filename in linecache.cache:
                self.cells[value.co_filename] = linecache.cache[value.co_filename]
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.FunctionType) and value.__module__ == "__main__":
            self.resolve_annotations(value)
        return super().reducer_override(value)

    def resolve_annotations(self, function: types.FunctionType) -> None:
        """A tool's schema comes from them, and a global that only their text names is left out."""
        with contextlib.suppress(Exception):  # one that cannot be resolved may never be needed
            written = function.__annotations__
            function.__annotations__ = typing.get_type_hints(function, include_extras=True)
            self.restore.callback(setattr, function, "__annotations__", written)


def dump(value: Any, file: IO[bytes]) -> None:
    """The second pickle is the cells' source, for tracebacks and `inspect.getsource`."""
    with contextlib.ExitStack() as restore:
        pickler = Pickler(file, restore)
        pickler.dump(value)
    cloudpickle.dump(pickler.cells, file)


def can_be_sent(value: Any) -> bool:
    try:
        dump(value, io.BytesIO())
    except Exception:
        return False
    return True


def used_by(value: Any) -> Iterator[tuple[str, Any]]:
    """The named values that go with one of the user's own functions, classes or objects."""
    if isinstance(value, functools.partial):
        yield from {name_of(value): value.func, **value.keywords}.items()
    elif isinstance(value, types.MethodType):
        yield "self", value.__self__
    elif isinstance(value, types.FunctionType):
        codes = [value.__code__]
        for code in codes:
            codes += filter(inspect.iscode, code.co_consts)
            names = filter(value.__globals__.__contains__, code.co_names)
            yield from ((name, value.__globals__[name]) for name in names)
        yield from inspect.getclosurevars(value).nonlocals.items()
    elif getattr(value, "__module__", None) == "__main__":
        yield from getattr(value, "__dict__", {}).items()
        if not isinstance(value, type):
            yield type(value).__name__, type(value)


def find_unsendable(value: Any, seen: set[int]) -> list[str]:
    """The chain of names from `value` to something that it uses and that cannot be pickled."""
    seen.add(id(value))
    for name, used in used_by(value):
        is_internal = name.startswith("__") and not inspect.isfunction(used)
        if id(used) not in seen and not is_internal and not can_be_sent(used):
            return [name, *find_unsendable(used, seen)]
    return []


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))


class Functions:
    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.by_name: dict[str, Callable[..., Any]] = {}

    def add(self, function: Callable[..., Any]) -> str:
        """Returns its FILE.py:NAME."""
        name, copy = name_of(function), 1
        while self.by_name.setdefault(name, function) is not function:
            copy += 1
            name = f"{name_of(function)}_{copy}"
        return f"{self.inputs.folder / MODULE_FILE}:{name}"

    def store(self) -> None:
        if not self.by_name:
            return
        pickle = self.inputs.store("functions-{digest}.pickle", self.write_pickle)
        path = [os.path.abspath(folder) for folder in sys.path]
        source = MODULE_SOURCE.format(path=path, pickle=pickle.name)
        self.inputs.store(MODULE_FILE, lambda file: file.write(source.encode()))

    def write_pickle(self, file: IO[bytes]) -> None:
        try:
            dump(self.by_name, file)
        except Exception as failure:
            for name, function in self.by_name.items():
                if not can_be_sent(function):
                    chain = ", which uses ".join([name, *find_unsendable(function, set())])
                    raise Error(
                        f"cannot send {chain} to the job's processes: {failure}",
                        "open clients, connections, files and locks inside the function, or keep "
                        "them in a module that it imports",
                    ) from None
            raise
