"""Loads a user's Python function, and says what went wrong in it."""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any


class UserError(Exception):
    """A fault that needs no traceback. Its arguments are the message and a hint."""


def is_taken(name: str, folder: Path) -> bool:
    """Whether importing `name` could mean something that is not in `folder`."""
    elsewhere = [entry for entry in sys.path if Path(entry).resolve() != folder.resolve()]
    return (
        name in sys.modules
        or name in sys.builtin_module_names
        or importlib.machinery.PathFinder.find_spec(name, elsewhere) is not None
    )


def run_module(name: str, path: Path) -> ModuleType:
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def load_in_package(path: Path, levels: int) -> ModuleType:
    """For a file whose relative imports reach `levels` folders up."""
    root = path.parents[min(levels, len(path.parents)) - 1]
    while root != root.parent and (root.parent / "__init__.py").is_file():
        root = root.parent
    is_free = root.name.isidentifier() and not is_taken(root.name, root.parent)
    name = root.name if is_free else "baton_package"
    sys.path.append(str(path.parent))
    if (root / "__init__.py").is_file():
        run_module(name, root / "__init__.py")
    else:
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(root)]
    return importlib.import_module(".".join((name, *path.relative_to(root).with_suffix("").parts)))


@functools.cache  # so that two functions of one file share its globals
def load_file(path: Path) -> ModuleType:
    nodes = ast.walk(ast.parse(path.read_bytes(), str(path)))
    levels = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    if levels:
        return load_in_package(Path(os.path.abspath(path)), levels)
    if not is_taken(path.stem, path.parent):
        sys.path.insert(0, str(path.parent))
        return run_module(path.stem, path)  # under its own name it can be pickled
    # Such as verl's math_verify.py, which imports the package of that name.
    sys.path = [entry for entry in sys.path if Path(entry).resolve() != path.parent.resolve()]
    sys.path.append(str(path.parent))
    return run_module(f"baton_{path.stem}", path)


def load_function(target: str) -> Callable[..., Any]:
    place, _, name = target.rpartition(":")
    is_file = place.endswith(".py") or "/" in place
    if is_file and not Path(place).is_file():
        raise UserError(f"there is no file {place}", "a relative path starts at run.json's folder")
    sys.path.insert(0, os.getcwd())
    module = load_file(Path(place)) if is_file else importlib.import_module(place)
    try:
        function = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        function = None
    if not callable(function):
        names = ", ".join(name for name, _ in inspect.getmembers(module, inspect.isfunction))
        raise UserError(f"{place} has no function {name}", f"it has: {names or 'none'}")
    return function


def is_pythons(file: str) -> bool:
    """Packages may be installed within the standard library's folder."""
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages/" not in file
    return is_standard or file.startswith("<")


def summarise(failure: BaseException) -> str:
    """One line, with the place in the user's code."""
    if isinstance(failure, UserError):
        return str(failure.args[0]).encode(errors="replace").decode()
    message = f"{type(failure).__name__}: {failure!s:.600}"
    frames = traceback.extract_tb(failure.__traceback__)
    theirs = [frame for frame in frames if not is_pythons(frame.filename)]
    if theirs and not isinstance(failure, SyntaxError):  # which names its own place
        message = f"{theirs[-1].filename}, line {theirs[-1].lineno}: {message}"
    return message.encode(errors="replace").decode()


def describe_failure(failure: BaseException, interpreter_key: str) -> dict[str, str]:
    """The answer that ends the job. The traceback goes to standard error."""
    hint = ""
    if isinstance(failure, UserError):
        hint = failure.args[1]
    else:
        traceback.print_exception(type(failure), failure, failure.__traceback__)
        if isinstance(failure, ModuleNotFoundError) and "." not in (failure.name or "."):
            hint = f"install it for {sys.executable}, or set {interpreter_key}"
    return {"error": summarise(failure), "hint": hint}


def take_standard_streams() -> tuple[int, int]:
    """Moves input and output to new descriptors, so that users' code may print and read freely."""
    descriptors = os.dup(0), os.dup(1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return descriptors
