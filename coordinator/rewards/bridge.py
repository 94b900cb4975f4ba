"""Calls an unchanged TRL, verl or OpenRLHF reward function on behalf of the coordinator.

The coordinator embeds this file, and runs it with the function's name as its argument and `setup`
among its globals. It answers once when the function is loaded, and then once for each line of
samples (see scorer.h) on standard input. Any answer may be {"error", "hint"} instead.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import json
import math
import os
import sys
import traceback
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, TextIO

# What each style passes by itself.
SUPPLIED = {
    "verl": ("solution_str", "data_source", "extra_info"),
    "openrlhf": ("queries", "prompts"),
    "trl": ("completions", "completion_ids", "prompts", "trainer_state", "log_extra", "log_metric"),
}
# The parameters that give a style away, in order of precedence.
TELLTALES = {
    "solution_str": "verl",
    "queries": "openrlhf",
    "completions": "trl",
    "completion_ids": "trl",
    "prompts": "trl",
}
ANSWER_NAMES = ("answer", "ground_truth", "labels")
VALUE_KEYS = ("rewards", "score", "reward")


class RewardError(Exception):
    """A fault that needs no traceback. Its arguments are the message and a hint."""


def load_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))
    # Under its own name it can be pickled, unless that name is taken.
    name = "baton_reward" if path.stem in sys.modules else path.stem
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def load_function(target: str) -> Callable[..., Any]:
    place, _, name = target.rpartition(":")
    is_file = place.endswith(".py") or "/" in place
    if is_file and not Path(place).is_file():
        raise RewardError(
            f"there is no file {place}", "a relative path starts at run.json's folder"
        )
    module = load_file(Path(place)) if is_file else importlib.import_module(place)
    try:
        function = reduce(getattr, name.split("."), module)
    except AttributeError:
        function = None
    if not callable(function):
        names = ", ".join(name for name, _ in inspect.getmembers(module, inspect.isfunction))
        raise RewardError(f"{place} has no function {name}", f"it has: {names or 'none'}")
    return function


def style_of(signature: inspect.Signature) -> str | None:
    for name, style in TELLTALES.items():
        if name in signature.parameters:
            return style
    return "trl" if takes_any(signature) else None


def takes_any(signature: inspect.Signature) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())


def accepts(signature: inspect.Signature, kwargs: dict[str, Any]) -> bool:
    try:
        signature.bind(**kwargs)
    except TypeError:
        return False
    return True


def plain(result: Any) -> Any:
    """Tensors and arrays as lists and numbers."""
    return result.tolist() if hasattr(result, "tolist") else result


def to_number(result: Any) -> float | None:
    result = plain(result)
    if isinstance(result, dict):
        for key in VALUE_KEYS:
            if key in result:
                return to_number(result[key])
    if isinstance(result, (list, tuple)) and len(result) == 1:
        return to_number(result[0])
    if result is None:
        return None
    if not hasattr(result, "__float__"):
        raise RewardError(f"the function returned {result!r:.200}, not a number or None", "")
    return float(result) if math.isfinite(result) else None


def extras_of(result: Any) -> dict[str, Any]:
    """What a function returned beside its reward."""
    if not isinstance(result, dict):
        return {}
    value_key = next(key for key in VALUE_KEYS if key in result)
    extras = {key: extra for key, extra in result.items() if key != value_key}
    return {**extras, **logs} if isinstance(logs := result.get("extra_logs"), dict) else extras


def numbers_in(extras: dict[str, Any]) -> dict[str, float | None]:
    numbers = {}
    for key, extra in extras.items():
        with contextlib.suppress(RewardError, TypeError, ValueError, OverflowError):
            if str(key).isprintable():
                numbers[str(key)] = to_number(extra)
    return numbers


def ignore(*arguments: Any, **keywords: Any) -> None:
    """Stands in for TRL's log_extra, which adds columns to a table of completions."""


class Reward:
    """A user's function, and how to call it."""

    def __init__(self, target: str, style: str | None, kwargs: dict[str, Any]) -> None:
        self.loop = asyncio.new_event_loop()  # one for good, since clients bind themselves to it
        asyncio.set_event_loop(self.loop)
        self.logged: dict[str, Any] = {}  # during this call
        function = load_function(target)
        signature = inspect.signature(function)
        if style_of(signature) is None and accepts(signature, kwargs):
            made = function(**kwargs)  # a factory, as TRL's get_soft_overlong_punishment is
            if callable(made):
                function, signature, kwargs = made, inspect.signature(made), {}
        self.function, self.signature, self.kwargs = function, signature, kwargs
        self.style = style or style_of(signature)
        if self.style is None:
            raise RewardError(
                f"the parameters {signature} are not those of a TRL, verl or OpenRLHF reward",
                "name one completions, solution_str or queries, or set the reward's style",
            )
        for name in kwargs:
            if name not in signature.parameters and not takes_any(signature):
                raise RewardError(f"kwargs has {name}, but the parameters are {signature}", "")
        named = [
            p
            for p in signature.parameters.values()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        # OpenRLHF passes its three by position, so they may go by any name.
        renamed = self.style == "openrlhf" and "queries" not in signature.parameters
        self.by_position = 3 if renamed else 0
        # The parameters that only the row can fill.
        self.columns = [
            p.name
            for p in named[self.by_position :]
            if p.default is p.empty and p.name not in (*SUPPLIED[self.style], *kwargs)
        ]

    def describe(self) -> dict[str, Any]:
        is_async = inspect.iscoroutinefunction(self.function)
        return {
            "takes_groups": self.style == "trl" or is_async,
            # verl and OpenRLHF fix the signature, so a function may take an answer it ignores.
            "needs": [c for c in self.columns if self.style == "trl" or c not in ANSWER_NAMES],
        }

    def column(self, sample: dict[str, Any], name: str) -> Any:
        return sample["row"].get(name, sample["answer"] if name in ANSWER_NAMES else None)

    def call(self, arguments: dict[str, Any], *positional: Any) -> Any:
        if not takes_any(self.signature):
            arguments = {k: v for k, v in arguments.items() if k in self.signature.parameters}
        return self.function(*positional, **{**arguments, **self.kwargs})

    def log_metric(self, name: str, value: Any) -> None:
        self.logged[name] = value

    def call_trl(self, samples: list[dict[str, Any]]) -> Any:
        first = samples[0]
        names = [name for name in first["row"] if name not in ("prompt", "completion")]
        arguments: dict[str, Any] = {
            name: [self.column(sample, name) for sample in samples] for name in names + self.columns
        }
        completions = [sample["completion"] for sample in samples]
        if isinstance(first["prompt"], list):
            completions = [[{"role": "assistant", "content": text}] for text in completions]
        arguments.update(
            prompts=[sample["prompt"] for sample in samples],
            completions=completions,
            completion_ids=[sample["completion_ids"] for sample in samples],
            trainer_state=SimpleNamespace(global_step=first["step"], max_steps=first["steps"]),
            log_extra=ignore,
            log_metric=self.log_metric,
        )
        return self.call(arguments)

    def call_verl(self, sample: dict[str, Any]) -> Any:
        arguments = {name: self.column(sample, name) for name in self.columns}
        arguments.update(
            data_source=sample["row"].get("data_source"),
            solution_str=sample["completion"],
            ground_truth=sample["answer"],
            extra_info=sample["row"].get("extra_info") or {},
        )
        return self.call(arguments)

    def call_openrlhf(self, sample: dict[str, Any]) -> Any:
        arguments = {name: [self.column(sample, name)] for name in self.columns}
        usual = {
            "queries": [sample["full_prompt"] + sample["full_completion"]],
            "prompts": [sample["full_prompt"]],
            "labels": [sample["answer"]],
        }
        if self.by_position:
            return self.call(arguments, *usual.values())
        return self.call({**arguments, **usual})

    def score(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        self.logged.clear()
        if self.style == "trl":
            results = [self.call_trl(samples)]
        else:
            call = self.call_verl if self.style == "verl" else self.call_openrlhf
            results = [call(sample) for sample in samples]
        if inspect.isawaitable(results[0]):
            results = self.loop.run_until_complete(asyncio.gather(*results))
        if self.style == "trl":
            results = plain(results[0])
            if not isinstance(results, (list, tuple)) or len(results) != len(samples):
                raise RewardError(
                    f"the function returned {results!r:.200} for {len(samples)} completions",
                    "a TRL reward returns a list with a number or None for each completion",
                )
        return {
            "values": [to_number(result) for result in results],
            "extras": [numbers_in({**self.logged, **extras_of(result)}) for result in results],
        }


def describe_failure(failure: BaseException) -> dict[str, str]:
    hint = ""
    if isinstance(failure, RewardError):
        message, hint = failure.args
    else:
        traceback.print_exc()
        message = f"{type(failure).__name__}: {failure!s:.600}"
        frames = traceback.extract_tb(failure.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith("<")]
        if theirs:
            message = f"{theirs[-1].filename}, line {theirs[-1].lineno}: {message}"
        if isinstance(failure, ImportError):
            hint = f"install it for {sys.executable}, or set the reward's interpreter"
    return {"error": message.encode(errors="replace").decode(), "hint": hint}


def take_standard_streams() -> tuple[TextIO, TextIO]:
    """Moves the protocol to new descriptors, so that the function may print and read freely."""
    streams = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return streams


def main(target: str, setup: dict[str, Any]) -> None:
    requests, replies = take_standard_streams()
    try:
        reward = Reward(target, setup["style"], setup["kwargs"] or {})
        print(json.dumps(reward.describe()), file=replies, flush=True)
        for line in requests:
            print(json.dumps(reward.score(json.loads(line))), file=replies, flush=True)
    except BaseException as failure:  # sys.exit() in a reward is a failure too
        print(json.dumps(describe_failure(failure)), file=replies, flush=True)


if __name__ == "__main__":
    main(sys.argv.pop(), globals()["setup"])
