"""The two built-in programs, TRL's tool loop and OpenRLHF's feedback loop.

Both ask for turns over the job's HTTP API, as any agent does.
"""

from __future__ import annotations

import functools
import http.client
import json
import urllib.parse
import uuid
from collections.abc import Callable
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
        self.sample: dict[str, Any] = json.loads(json.dumps(task["sample"]))
        self.address = urllib.parse.urlsplit(task["base_url"])
        self.prompt_tokens: int | None = None
        self.outcome: dict[str, Any] = {"scores": {}}  # see agents.h

    def ask(self, route: str, request: dict[str, Any]) -> dict[str, Any] | None:
        """The next turn, or None if the episode has no room for one."""
        connection = http.client.HTTPConnection(self.address.netloc)
        headers = {"Authorization": f"Bearer {self.api_key}", "Content-Type": "application/json"}
        body = json.dumps({**request, "model": self.task["model"], "return_token_ids": True})
        try:
            connection.request("POST", f"{self.address.path}/{route}", body.encode(), headers)
            reply = json.load(connection.getresponse())
        finally:
            connection.close()
        if "error" in reply:
            if reply["error"].get("code") in LIMITS and self.prompt_tokens is not None:
                return None
            raise UserError(f"its request was refused: {reply['error']['message']}", "")
        choice: dict[str, Any] = reply["choices"][0]
        context = reply.get("prompt_token_ids") or choice["prompt_token_ids"]
        if self.prompt_tokens is None:
            self.prompt_tokens = len(context)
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


class ToolLoop:
    """GRPOTrainer._tool_call_loop, for one episode."""

    def __init__(self, episode: Episode, tools: dict[str, Tool]) -> None:
        self.episode, self.tools = episode, tools
        row = episode.sample["row"]
        info = row["extra_info"] if isinstance(row.get("extra_info"), dict) else {}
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

    def start_call(self, name: str, arguments: Any) -> Callable[[], Any]:
        if name not in self.tools:
            raise ValueError(f"Tool {name} not found.")
        tool = self.tools[name]
        copy = json.loads(json.dumps(arguments))  # a tool that changes them must not change history
        return self.episode.caller.start(
            functools.partial(tool.run, copy, self.agent_data), tool.timeout_seconds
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
        names = [call["function"]["name"] for call in calls]
        texts, waits = {}, {}
        is_async = [name in self.tools and self.tools[name].is_async for name in names]
        for index in sorted(range(len(calls)), key=is_async.__getitem__):
            start = functools.partial(
                self.start_call, names[index], calls[index]["function"]["arguments"]
            )
            if is_async[index]:
                waits[index] = start()
            else:
                texts[index] = self.await_text(lambda start=start: start()())  # type: ignore[misc]
        texts.update({index: self.await_text(wait) for index, wait in waits.items()})
        return [
            {"role": "tool", "name": name, "content": texts[index]}
            for index, name in enumerate(names)
        ]

    def answer_turn(self, choice: dict[str, Any]) -> list[Message]:
        if choice["turns_left"] == 0:
            return []
        if choice.get("parse_error") and choice["finish_reason"] != "length":
            text = self.error_text(f"The tool call is malformed: {choice['parse_error']}")
            return [{"role": "tool", "name": "unknown", "content": text}]
        return self.answer_calls(self.messages[-1].get("tool_calls", []))

    def run(self) -> None:
        request: dict[str, Any] = {"messages": self.messages}
        if self.tools:
            request["tools"] = [tool.schema for tool in self.tools.values()]
        completion: list[Message] = []
        answers: list[Message] = []
        while choice := self.episode.ask("chat/completions", request):
            self.messages.append(read_message(choice))
            completion += [*answers, self.messages[-1]]  # answers that find no room are taken back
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


def run_feedback_loop(episode: Episode, instance: Any, seconds: float) -> None:
    """MultiTurnAgentExecutor.execute. Its texts, like vLLM's, lack the token that ends a turn."""
    label, call = episode.sample["label"], episode.caller.call
    first = {"observation": episode.sample["full_prompt"], "label": label}
    prompt = observation = call(functools.partial(instance.reset, first), seconds)["observation"]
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
        reward = to_number(result["rewards"])
        total += float("nan") if reward is None else reward
        logs = {"scores": plain(result.get("scores", total)), **(result.get("extra_logs") or {})}
        settings = result.get("sampling_params") or settings
        if result["done"]:
            break
        feedback = result_text(result["environment_feedback"])
        observation += action + feedback
        prompt += choice["text"] + feedback
    episode.sample["completion"] = completion
    episode.outcome["scores"]["agent"] = {"value": to_number(total), "extras": numbers_in(logs)}
