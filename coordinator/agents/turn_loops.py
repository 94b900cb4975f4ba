"""The two built-in programs, TRL's tool loop and OpenRLHF's feedback loop.

Both ask for turns over the job's HTTP API, as any agent does.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import http.client
import json
import urllib.parse
import uuid
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from bridge import numbers_in, plain, to_number
from timed_calls import Caller
from toolbox import Tool, result_text
from user_code import UserError

Message = dict[str, Any]

LIMITS = ("context_length_exceeded", "max_turns_exceeded")


class Episode:
    """One episode, as its program sees it."""

    def __init__(self, task: dict[str, Any], api_key: str, caller: Caller) -> None:
        self.task, self.api_key, self.caller = task, api_key, caller
        # As a reward gets it, but with no completion yet. A copy, which users' code may change.
        self.sample: dict[str, Any] = copy.deepcopy(task["sample"])
        self.address = urllib.parse.urlsplit(task["base_url"])
        self.needs_ids = False  # for a reward that is called in this process
        self.prompt_tokens = 0
        self.has_begun = False
        self.outcome: dict[str, Any] = {"scores": {}}  # see agents.h

    def ask(self, route: str, request: dict[str, Any]) -> dict[str, Any] | None:
        """The next turn, or None if the episode has no room for one."""
        connection = http.client.HTTPConnection(self.address.netloc)
        headers = {"Authorization": f"Bearer {self.api_key}", "Content-Type": "application/json"}
        body = json.dumps(
            {**request, "model": self.task["model"], "return_token_ids": self.needs_ids}
        )
        try:
            connection.request("POST", f"{self.address.path}/{route}", body.encode(), headers)
            reply = json.load(connection.getresponse())
        finally:
            connection.close()
        if "error" in reply:
            if reply["error"].get("code") in LIMITS and self.has_begun:
                return None
            raise UserError(f"its request was refused: {reply['error']['message']}", "")
        choice: dict[str, Any] = reply["choices"][0]
        self.has_begun = True
        if self.needs_ids:
            context = reply.get("prompt_token_ids") or choice["prompt_token_ids"]
            self.prompt_tokens = self.prompt_tokens or len(context)
            self.sample["completion_ids"] = context[self.prompt_tokens :] + choice["token_ids"]
        return choice


def read_message(choice: dict[str, Any]) -> Message:
    """From OpenAI's form to TRL's."""
    given = choice["message"]
    message = {"role": "assistant", "content": given.get("content") or ""}
    if given.get("reasoning_content"):
        message["reasoning_content"] = given["reasoning_content"]
    if given.get("tool_calls"):
        message["tool_calls"] = [
            {
                "type": "function",
                "function": {
                    **call["function"],
                    "arguments": json.loads(call["function"]["arguments"]),
                },
            }
            for call in given["tool_calls"]
        ]
    return message


def refuse_unknown(name: str) -> None:
    raise ValueError(f"Tool {name} not found.")


def text_of(message: Message) -> str:
    return result_text(message.get("content") or "")


def extra_info_of(row: dict[str, Any]) -> dict[str, Any]:
    """verl's column, which may be the text of its JSON."""
    info = row.get("extra_info")
    if isinstance(info, str):
        with contextlib.suppress(ValueError):
            info = json.loads(info)
    return info if isinstance(info, dict) else {}


class ToolLoop:
    """GRPOTrainer._tool_call_loop, for one episode."""

    def __init__(self, episode: Episode, tools: dict[str, Tool]) -> None:
        self.episode, self.tools = episode, tools
        row = episode.sample["row"]
        info = extra_info_of(row)
        if info.get("tool_selection"):
            self.tools = {name: tools[name] for name in info["tool_selection"] if name in tools}
        if row.get("agent_name") == "single_turn_agent":
            self.tools = {}
        self.messages: list[Message] = list(episode.sample["prompt"])
        self.agent_data = SimpleNamespace(
            messages=self.messages,
            request_id=uuid.uuid4().hex,
            tools_kwargs=row.get("tools_kwargs") or info.get("tools_kwargs") or {},
            tool_rewards=[],
            extra_fields={},
            metrics={},
        )
        self.errors = 0

    def start_call(self, function: dict[str, Any]) -> Callable[[], Any]:
        """Returns what waits for the result."""
        if function["name"] not in self.tools:
            return functools.partial(refuse_unknown, function["name"])
        tool = self.tools[function["name"]]
        arguments = copy.deepcopy(function["arguments"])  # so that no tool can change history
        return self.episode.caller.start(
            functools.partial(tool.run, arguments, self.agent_data), tool.timeout_seconds
        )

    def error_text(self, cause: object) -> str:
        self.errors += 1
        return result_text({"error": f"{cause!s:.10000}"})

    def await_text(self, wait: Callable[[], Any]) -> str:
        try:
            return result_text(wait())
        except BaseException as failure:
            return self.error_text(failure)

    def answer_calls(self, calls: list[dict[str, Any]]) -> list[Message]:
        """Blocking tools run one after another, and then the async ones together."""
        functions = dict(enumerate(call["function"] for call in calls))
        async_names = {name for name, tool in self.tools.items() if tool.is_async}
        texts = {
            index: self.await_text(self.start_call(function))
            for index, function in functions.items()
            if function["name"] not in async_names
        }
        waits = {
            i: self.start_call(function) for i, function in functions.items() if i not in texts
        }
        texts.update({index: self.await_text(wait) for index, wait in waits.items()})
        return [
            {"role": "tool", "name": function["name"], "content": texts[index]}
            for index, function in functions.items()
        ]

    def answer_turn(self, choice: dict[str, Any]) -> list[Message]:
        if choice["turns_left"] == 0:
            return []
        if choice.get("parse_error") and choice["finish_reason"] != "length":
            text = self.error_text(f"The tool call is malformed: {choice['parse_error']}")
            return [{"role": "tool", "name": "unknown", "content": text}]
        return self.answer_calls(self.messages[-1].get("tool_calls", []))

    def ending(self) -> dict[str, bool]:
        """A prompt may stop within a turn of the assistant's, which the model then continues."""
        last = self.messages[-1]
        continues = last["role"] == "assistant" and "tool_calls" not in last
        return {"continue_final_message": True} if continues else {}

    def run(self) -> None:
        request: dict[str, Any] = {"messages": self.messages}
        if self.tools:
            request["tools"] = [tool.schema for tool in self.tools.values()]
        completion: list[Message] = []
        answers: list[Message] = []
        while choice := self.episode.ask("chat/completions", {**request, **self.ending()}):
            message = read_message(choice)
            completion += [*answers, message]  # answers that find no room are taken back
            if self.ending():
                message = {**message, "content": text_of(self.messages.pop()) + message["content"]}
            self.messages.append(message)
            answers = self.answer_turn(choice) if self.tools else []
            if not answers:
                break
            self.messages += answers
        self.episode.sample["messages"] = completion
        self.episode.outcome["tool_errors"] = self.errors
        if self.agent_data.tool_rewards:
            self.episode.outcome["tool_rewards"] = list(
                map(to_number, self.agent_data.tool_rewards)
            )


def field_of(result: Any, name: str, method: str) -> Any:
    if isinstance(result, Mapping) and name in result:
        return result[name]
    given = f"the keys {list(result)}" if isinstance(result, Mapping) else type(result).__name__
    raise UserError(f"the environment's {method} returned no {name!r}, but {given}", "")


def run_feedback_loop(episode: Episode, instance: Any, seconds: float) -> None:
    """MultiTurnAgentExecutor.execute. Its texts, like vLLM's, lack the token that ends a turn."""
    label, call = episode.sample["label"], episode.caller.call
    first = {"observation": episode.sample["full_prompt"], "label": label}
    start = call(functools.partial(instance.reset, first), seconds)
    prompt = observation = field_of(start, "observation", "reset")
    settings = SimpleNamespace(**episode.task["sampling"], stop=None)
    total, logs, completion, feedback = 0.0, {}, "", ""
    while choice := episode.ask(
        "completions",
        {
            "prompt": prompt,
            "add_special_tokens": False,
            "skip_special_tokens": False,
            "include_stop_str_in_output": True,
            **{key: getattr(settings, key) for key in ("temperature", "top_p", "stop")},
        },
    ):
        action = choice["text"]
        for end in episode.task["end_texts"]:
            action = action.removesuffix(end)
        completion += feedback + action
        state = {"observation_text": observation, "action_text": action, "label": label}
        step = functools.partial(instance.step, {**state, "sampling_params": settings})
        result = call(step, seconds)
        reward = to_number(field_of(result, "rewards", "step"))
        total += float("nan") if reward is None else reward
        logs = {"scores": plain(result.get("scores", total)), **(result.get("extra_logs") or {})}
        settings = result.get("sampling_params") or settings
        if field_of(result, "done", "step"):
            break
        feedback = result_text(field_of(result, "environment_feedback", "step"))
        observation += action + feedback
        prompt += choice["text"] + feedback
    episode.sample["completion"] = completion
    episode.outcome["scores"]["agent"] = {"value": to_number(total), "extras": numbers_in(logs)}
