"""What runs an episode: a user's agent, or a built-in loop round tools and an environment.

A program is made once, before the workers are forked, and imports all that it needs. Each worker
then calls `open`, which makes the objects that it must not share with the others.
"""

from __future__ import annotations

import functools
import inspect
import os
import socket
from typing import Any

from bridge import Call, Reward, is_async, numbers_in, split_result, takes_any
from timed_calls import Caller
from toolbox import Tool, by_name, function_tool, import_tools, result_text
from turn_loops import Episode, ToolLoop, run_feedback_loop
from user_code import UserError, load_function

AGENT_PARAMETERS = ("row", "base_url", "api_key", "model")
USE_AGENT = "write it as an `agent`, which asks for turns through OpenAI's API"


def load_target(target: str) -> Any:
    """Refuses what only runs inside its own framework."""
    loaded = load_function(target)
    name = target.rpartition(":")[2]
    if any(base.__name__ == "AgentLoopBase" for base in getattr(loaded, "__mro__", ())):
        raise UserError(f"{name} is an agent loop of verl's, which needs verl's servers", USE_AGENT)
    if list(inspect.signature(loaded).parameters) == ["prompts", "trainer"]:
        raise UserError(f"{name} is a rollout_func of TRL's, which needs TRL's trainer", USE_AGENT)
    return loaded


def as_score(result: Any) -> dict[str, Any]:
    value, extras = split_result(result, "reward")
    return {"value": value, "extras": numbers_in(extras)}


class Program:
    def open(self, caller: Caller) -> dict[str, Any]:
        """Returns the program's traits: see agents.h."""
        raise NotImplementedError

    def run(self, episode: Episode) -> None:
        """Fills in the episode's outcome. Whatever it raises fails the episode."""
        raise NotImplementedError

    def check_row(self, row: dict[str, Any]) -> None:
        """This and the next are called for each task, and whatever they raise ends the job."""

    def score(self, episodes: list[Episode], caller: Caller) -> None:
        """Adds to the scores of episodes that have succeeded."""


class Agent(Program):
    def __init__(self, target: str) -> None:
        self.function = load_target(target)
        signature = inspect.signature(self.function)
        self.names = [
            n for n in AGENT_PARAMETERS if n in signature.parameters or takes_any(signature)
        ]
        try:
            signature.bind(**dict.fromkeys(self.names))
        except TypeError:
            raise UserError(
                f"the agent's parameters are {signature}",
                f"it can be given only {', '.join(AGENT_PARAMETERS)}",
            ) from None

    def open(self, caller: Caller) -> dict[str, Any]:
        return {"gives_reward": True}

    def run(self, episode: Episode) -> None:
        given = {**episode.task, "row": episode.sample["row"], "api_key": episode.api_key}
        os.environ.update(OPENAI_BASE_URL=given["base_url"], OPENAI_API_KEY=given["api_key"])
        arguments = {name: given[name] for name in self.names}
        result = episode.caller.call(functools.partial(self.function, **arguments), None)
        try:
            episode.outcome["scores"]["agent"] = as_score(result)
        except UserError as failure:
            episode.outcome["no_reward"] = f"{failure.args[0]!a}"[1:-1]


def is_openrlhf(instance: Any) -> bool:
    """TRL does not await `reset`."""
    return hasattr(instance, "step") and is_async(instance.reset)


class BuiltIn(Program):
    def __init__(self, setup: dict[str, Any], door: socket.socket) -> None:
        self.makers = [import_tools(entry, i, door) for i, entry in enumerate(setup["tools"])]
        self.tools: list[Tool] = []
        self.factory = load_target(setup["environment"]) if setup["environment"] else None
        self.seconds = setup["timeout_seconds"]
        # As in TRL, an instance is made once and reset often. It stays with its caller's thread.
        self.instances: dict[Caller, Any] = {}
        rewards = [
            (entry, Reward(entry["python"], entry["style"], entry["kwargs"] or {}, True))
            for entry in setup["rewards"]
        ]
        self.rewards = [(entry, reward) for entry, reward in rewards if reward.takes_environments]

    def make_instance(self, caller: Caller) -> Any:
        assert self.factory
        instance = caller.call(self.factory, self.seconds)
        if hasattr(instance, "agent_instance_cls"):  # OpenRLHF's executor
            self.factory = instance.agent_instance_cls
            return self.make_instance(caller)
        if not callable(getattr(instance, "reset", None)):
            raise UserError(
                f"the environment {type(instance).__name__} has no method reset",
                "write it as TRL's environment_factory or OpenRLHF's AgentInstanceBase wants it",
            )
        return instance

    def tools_of(self, instance: Any) -> dict[str, Tool]:
        methods = [
            function_tool(getattr(instance, name), self.seconds)
            for name, _ in inspect.getmembers(type(instance), inspect.isfunction)
            if not name.startswith("_") and name not in ("reset", "get_reward")
        ]
        return by_name([*self.tools, *methods])

    def open(self, caller: Caller) -> dict[str, Any]:
        self.tools = [tool for make in self.makers for tool in caller.call(make, None)]
        instance = self.make_instance(caller) if self.factory else None
        traits = {"takes_groups": bool(self.rewards)}
        if is_openrlhf(instance):
            if self.tools:
                raise UserError("an OpenRLHF environment takes no tools", "remove the key tools")
            return {**traits, "gives_reward": True}
        self.instances[caller] = instance
        return {
            **traits,
            "gives_reward": hasattr(instance, "get_reward"),
            "needs_messages": True,
            "needs_calls": bool(self.tools_of(instance)),
        }

    def check_row(self, row: dict[str, Any]) -> None:
        if row.get("agent_name") not in (None, "tool_agent", "single_turn_agent"):
            raise UserError(
                f"agent_name is {row['agent_name']!r}, which names an agent loop of verl's",
                USE_AGENT,
            )

    def reset(self, episode: Episode, instance: Any) -> None:
        sample = episode.sample
        row = {**dict.fromkeys(sample["columns"]), **sample["row"]}
        try:
            inspect.signature(instance.reset).bind(**row)
        except TypeError as failure:
            raise UserError(
                f"the environment's reset {failure}: TRL's form is given every column by name, and "
                "OpenRLHF's has an async reset",
                "",
            ) from None
        observation = episode.caller.call(functools.partial(instance.reset, **row), self.seconds)
        if observation is not None:
            last = sample["prompt"][-1]
            text = result_text(observation)
            added = [{"type": "text", "text": text}] if isinstance(last["content"], list) else text
            sample["prompt"][-1] = {**last, "content": last["content"] + added}

    def run(self, episode: Episode) -> None:
        caller = episode.caller
        episode.needs_ids = bool(self.rewards)
        instance = self.instances.pop(caller, None)  # one whose episode fails is not used again
        if instance is None and self.factory:
            instance = self.make_instance(caller)
        episode.sample["environment"] = instance
        if is_openrlhf(instance):
            run_feedback_loop(episode, instance, self.seconds)
            return
        if instance is not None:
            self.reset(episode, instance)
        ToolLoop(episode, self.tools_of(instance)).run()
        if hasattr(instance, "get_reward"):
            result = caller.call(instance.get_reward, self.seconds)
            episode.outcome["scores"]["agent"] = as_score(result)
        self.instances[caller] = instance

    def score(self, episodes: list[Episode], caller: Caller) -> None:
        """TRL's rewards are called here, where the environments live."""
        for entry, reward in self.rewards:
            call = Call([episode.sample for episode in episodes])
            try:
                result = caller.call(
                    functools.partial(reward.start, call), entry["timeout_seconds"]
                )
                answer = reward.finish(call, result)
            except BaseException as failure:
                raise RewardFailure(entry["name"]) from failure
            for index, episode in enumerate(episodes):
                score = {"value": answer["values"][index], "extras": answer["extras"][index]}
                episode.outcome["scores"][entry["name"]] = score


class RewardFailure(Exception):
    """Its argument is the reward's name, and its cause what has happened."""


def load_program(setup: dict[str, Any], door: socket.socket) -> Program:
    return Agent(setup["agent"]) if setup["agent"] else BuiltIn(setup, door)
