"""Calls an unchanged TRL, verl or OpenRLHF reward function on behalf of the coordinator.

`main` is given the function's name as the process's argument.
It answers once when the function is loaded. Then each line on standard input is a call,
{"id", "samples"} (see scorer.h), which gets {"id", "values", "extras"}: in order, unless the
function is async. Any answer may have "error" and "hint" instead.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import json
import math
import os
import sys
import threading
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, TextIO

from user_code import UserError, describe_failure, load_function, take_standard_streams

ANSWER_NAMES = ("answer", "ground_truth", "labels")
INTERPRETER_KEY = "the reward's interpreter"


def takes_any(signature: inspect.Signature) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())


def accepts(signature: inspect.Signature, kwargs: dict[str, Any]) -> bool:
    try:
        signature.bind(**kwargs)
    except TypeError:
        return False
    return True


def is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(function.__call__)


def plain(result: Any) -> Any:
    """Tensors and arrays as lists and numbers."""
    return result.tolist() if hasattr(result, "tolist") else result


def to_number(result: Any) -> float | None:
    result = plain(result)
    if isinstance(result, (list, tuple)) and len(result) == 1:
        return to_number(result[0])
    if result is None:
        return None
    if not hasattr(result, "__float__"):
        raise UserError(f"the function returned {result!r:.200}, not a number or None", "")
    return float(result) if math.isfinite(result) else None


def numbers_in(extras: dict[Any, Any]) -> dict[str, float | None]:
    numbers = {}
    for key, extra in extras.items():
        with contextlib.suppress(UserError, TypeError, ValueError, OverflowError):
            if str(key).isprintable():
                numbers[str(key)] = to_number(extra)
    return numbers


def split_result(result: Any, usual_key: str) -> tuple[float | None, dict[Any, Any]]:
    """One sample's value, and what came beside it."""
    if isinstance(result, (list, tuple)) and len(result) == 1:
        result = result[0]
    if not isinstance(result, dict):
        return to_number(result), {}
    keys = (usual_key, "rewards", "score", "reward")
    value_key = next((key for key in keys if key in result), None)
    if value_key is None:
        raise UserError(
            f"the function returned {result!r:.200}, not a number or None",
            f'in a dict, the reward is "{usual_key}"',
        )
    extras = {key: extra for key, extra in result.items() if key != value_key}
    if isinstance(result.get("extra_logs"), dict):
        extras.update(result["extra_logs"])
    return to_number(result[value_key]), extras


def column(sample: dict[str, Any], name: str) -> Any:
    return sample["row"].get(name, sample["answer"] if name in ANSWER_NAMES else None)


class Call:
    """The samples of one call of the function, and what that logs meanwhile."""

    def __init__(self, samples: list[dict[str, Any]]) -> None:
        self.samples = samples
        self.metrics: dict[str, list[float]] = {}

    def each(self, field: str) -> list[Any]:
        return [sample[field] for sample in self.samples]

    def column(self, name: str) -> list[Any]:
        return [column(sample, name) for sample in self.samples]

    def column_names(self) -> list[str]:
        return list(dict.fromkeys([*self.samples[0]["columns"], *self.samples[0]["row"]]))

    def log_metric(self, name: str, value: Any) -> None:
        for key, number in numbers_in({name: value}).items():
            if number is not None:
                self.metrics.setdefault(key, []).append(number)

    def log_extra(self, column: str, values: Any) -> None:
        """TRL adds them to a table of completions, which is not kept here."""


class Style:
    """One framework's way to call a reward function."""

    supplied: tuple[str, ...]  # the arguments that it passes by itself
    value_key: str  # which member of a returned dict is the reward
    takes_groups = False  # one call has several samples, and returns a list
    takes_lists = True  # each argument is a list, with an item for each sample

    def arguments(self, call: Call) -> dict[str, Any]:
        raise NotImplementedError


class TrainerState(SimpleNamespace):
    """Those fields of transformers' TrainerState that can be given truly."""

    is_local_process_zero = is_world_process_zero = True
    is_hyper_param_search = False
    trial_name = trial_params = None

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"Baton's trainer_state has no {name}; it has {', '.join(vars(self))}")


class Trl(Style):
    """GRPOTrainer._calculate_rewards."""

    supplied = (
        "prompts",
        "completions",
        "completion_ids",
        "trainer_state",
        "log_extra",
        "log_metric",
    )
    value_key = "rewards"
    takes_groups = True

    def arguments(self, call: Call) -> dict[str, Any]:
        names = [name for name in call.column_names() if name not in ("prompt", "completion")]
        completions = call.each("completion")
        if isinstance(call.samples[0]["prompt"], list):
            completions = [
                sample.get("messages") or [{"role": "assistant", "content": sample["completion"]}]
                for sample in call.samples
            ]
        live = (
            {"environments": call.each("environment")} if "environment" in call.samples[0] else {}
        )
        return {
            **{name: call.column(name) for name in names},
            **live,
            "prompts": call.each("prompt"),
            "completions": completions,
            "completion_ids": call.each("completion_ids"),
            "trainer_state": TrainerState(**call.samples[0]["trainer_state"]),
            "log_extra": call.log_extra,
            "log_metric": call.log_metric,
        }


def extra_info(sample: dict[str, Any], **added: Any) -> Any:
    info = sample["row"].get("extra_info") or {}
    return {**info, **added, "rollout_reward_scores": {}} if isinstance(info, dict) else info


def of_episode(sample: dict[str, Any]) -> dict[str, Any]:
    """verl counts the prompt, each turn of the assistant, and each answer to one."""
    told = {"num_turns": 2 * sample.get("turns", 1)}
    return {**told, "tool_rewards": sample["tool_rewards"]} if "tool_rewards" in sample else told


class Verl(Style):
    """NaiveRewardManager."""

    supplied = ("data_source", "solution_str", "ground_truth", "extra_info")
    value_key = "score"
    takes_lists = False

    def arguments(self, call: Call) -> dict[str, Any]:
        (sample,) = call.samples
        return {
            "data_source": column(sample, "data_source"),
            "solution_str": sample["completion"],
            "ground_truth": sample["answer"],
            "extra_info": extra_info(sample, **of_episode(sample)),
        }


class VerlBatch(Style):
    """BatchRewardManager."""

    supplied = ("data_sources", "solution_strs", "ground_truths", "extra_infos")
    value_key = "score"
    takes_groups = True

    def arguments(self, call: Call) -> dict[str, Any]:
        return {
            "data_sources": call.column("data_source"),
            "solution_strs": call.each("completion"),
            "ground_truths": call.each("answer"),
            "extra_infos": [extra_info(sample) for sample in call.samples],
        }


class OpenRlhf(Style):
    """SingleTurnAgentExecutor, which passes its three by position."""

    supplied = ("queries", "prompts", "labels")
    value_key = "rewards"

    def arguments(self, call: Call) -> dict[str, Any]:
        (sample,) = call.samples
        return {
            "queries": [sample["full_prompt"] + sample["full_completion"]],
            "prompts": [sample["full_prompt"]],
            "labels": [sample["label"]],
        }


STYLES = {"trl": Trl(), "verl": Verl(), "verl_batch": VerlBatch(), "openrlhf": OpenRlhf()}
# The parameters that give a style away, in order of precedence.
TELLTALES = {
    "solution_str": "verl",
    "solution_strs": "verl_batch",
    "queries": "openrlhf",
    "completions": "trl",
    "completion_ids": "trl",
    "prompts": "trl",
}


def style_of(signature: inspect.Signature, chosen: str | None = None) -> Style | None:
    told = next((style for name, style in TELLTALES.items() if name in signature.parameters), None)
    if (chosen, told) == ("verl", "verl_batch"):
        return STYLES["verl_batch"]
    name = chosen or told or ("trl" if takes_any(signature) else None)
    return STYLES[name] if name else None


class Reward:
    """A user's function, and how to call it."""

    def __init__(
        self, target: str, chosen_style: str | None, kwargs: dict[str, Any], has_environments: bool
    ) -> None:
        function = load_function(target)
        signature = inspect.signature(function)
        if style_of(signature) is None and accepts(signature, kwargs):
            made = function(**kwargs)  # a factory, as TRL's get_soft_overlong_punishment is
            if callable(made):
                function, signature, kwargs = made, inspect.signature(made), {}
        style = style_of(signature, chosen_style)
        if style is None:
            raise UserError(
                f"the parameters {signature} are not those of a TRL, verl or OpenRLHF reward",
                "name one completions, solution_str or queries, or set the reward's style",
            )
        for name in kwargs:
            if name not in signature.parameters and not takes_any(signature):
                raise UserError(f"kwargs has {name}, but the parameters are {signature}", "")
        self.function, self.signature, self.kwargs, self.style = function, signature, kwargs, style

        named = [
            p
            for p in signature.parameters.values()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        first_three = named[:3] if isinstance(style, OpenRlhf) else []
        self.all_by_position = isinstance(style, OpenRlhf) and "queries" not in signature.parameters
        # OpenRLHF's own name for each parameter that has another.
        self.renamed = {
            p.name: style.supplied[place]
            for place, p in enumerate(first_three)
            if p.kind is not p.KEYWORD_ONLY and p.name not in (*style.supplied, *kwargs)
        }
        # The parameters that only the row can fill.
        self.takes_environments = has_environments and isinstance(style, Trl)
        filled = (*style.supplied, *self.renamed, *kwargs)
        if self.takes_environments:
            filled += ("environments",)
        self.columns = [p.name for p in named if p.default is p.empty and p.name not in filled]

    def describe(self) -> dict[str, Any]:
        return {
            "takes_groups": self.style.takes_groups,
            "is_async": is_async(self.function),
            "needs": self.columns,
        }

    def start(self, call: Call) -> Any:
        """Returns the function's result, which may be awaitable."""
        supplied = self.style.arguments(call)
        positional = list(supplied.values()) if self.all_by_position else []
        arguments = {} if self.all_by_position else dict(supplied)
        for name in self.columns:
            values = call.column(name)
            arguments[name] = values if self.style.takes_lists else values[0]
        for name, usual in {} if self.all_by_position else self.renamed.items():
            arguments[name] = call.column(name) if name in call.column_names() else supplied[usual]
        if not takes_any(self.signature):
            arguments = {k: v for k, v in arguments.items() if k in self.signature.parameters}
        return self.function(*positional, **{**arguments, **self.kwargs})

    def finish(self, call: Call, result: Any) -> dict[str, Any]:
        results = [result]
        if self.style.takes_groups:
            result = plain(result)
            is_list = isinstance(result, Iterable) and not isinstance(result, (str, dict))
            results = list(result) if is_list else []
            if len(results) != len(call.samples):
                raise UserError(
                    f"the function returned {result!r:.200} for {len(call.samples)} completions",
                    "it must return a list with a number or None for each completion",
                )
        parts = [split_result(result, self.style.value_key) for result in results]
        means = {name: sum(values) / len(values) for name, values in call.metrics.items()}
        return {
            "values": [value for value, _ in parts],
            "extras": [numbers_in({**means, **extras}) for _, extras in parts],
        }


class Server:
    """Answers the coordinator's calls. Whatever the function raises, sys.exit() too, is an answer.

    The function runs in the main thread, where it may use signals, as math-verify does.
    """

    def __init__(self) -> None:
        requests, replies = take_standard_streams()
        self.requests: TextIO = os.fdopen(requests)
        self.replies: TextIO = os.fdopen(replies, "w")
        self.loop = asyncio.new_event_loop()  # one for good, since clients bind themselves to it
        asyncio.set_event_loop(self.loop)

    def reply(self, answer: dict[str, Any]) -> None:
        print(json.dumps(answer), file=self.replies, flush=True)

    def restore_loop(self) -> None:
        """The user's code may have closed it, or unset it as asyncio.run does."""
        if self.loop.is_closed():
            self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)

    def answer(self, reward: Reward, request: dict[str, Any]) -> None:
        try:
            call = Call(request["samples"])
            self.restore_loop()
            result = reward.start(call)
            if inspect.isawaitable(result):
                result = self.loop.run_until_complete(result)
            answer = reward.finish(call, result)
        except BaseException as failure:
            answer = describe_failure(failure, INTERPRETER_KEY)
        self.reply({"id": request["id"], **answer})

    async def answer_async(self, reward: Reward, request: dict[str, Any]) -> None:
        try:
            call = Call(request["samples"])
            answer = reward.finish(call, await reward.start(call))
        except BaseException as failure:
            answer = describe_failure(failure, INTERPRETER_KEY)
        self.reply({"id": request["id"], **answer})

    def serve_async(self, reward: Reward) -> None:
        tasks = set()  # the loop holds them only weakly

        def begin(request: dict[str, Any]) -> None:
            task = self.loop.create_task(self.answer_async(reward, request))
            tasks.add(task)
            task.add_done_callback(tasks.discard)

        def read_requests() -> None:
            for line in self.requests:
                self.loop.call_soon_threadsafe(begin, json.loads(line))
            self.loop.call_soon_threadsafe(self.loop.stop)

        self.restore_loop()
        threading.Thread(target=read_requests, daemon=True).start()
        self.loop.run_forever()

    def serve(self, target: str, setup: dict[str, Any]) -> None:
        try:
            reward = Reward(target, setup["style"], setup["kwargs"] or {}, setup["environments"])
        except BaseException as failure:
            self.reply(describe_failure(failure, INTERPRETER_KEY))
            return
        self.reply(reward.describe())
        if is_async(reward.function):
            self.serve_async(reward)
            return
        for line in self.requests:
            self.answer(reward, json.loads(line))


def main(setup: dict[str, Any]) -> None:
    Server().serve(sys.argv.pop(), setup)
