"""The benchmark's users of the HTTP API. A job imports this file alone, as its `agent`."""

import json
import random
import time
import urllib.request
from typing import Any

RESULT = "12345678"  # a token for each digit


def post(base_url: str, api_key: str, route: str, body: dict[str, Any]) -> bytes:
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    data = json.dumps(body | {"model": "any"}).encode()
    with urllib.request.urlopen(urllib.request.Request(base_url + route, data, headers)) as reply:
        return bytes(reply.read())


def agent(row: dict[str, Any], base_url: str, api_key: str) -> dict[str, float]:
    """A loop like that of `tools`, which random weights could not drive: they write no calls."""
    messages, waited = list(row["prompt"]), 0.0
    for turn in range(row["turns"]):
        if turn:
            seconds = random.uniform(0, row["tool_seconds"])
            time.sleep(seconds)
            waited += seconds
            messages.append({"role": "tool", "content": RESULT})
        request = {"messages": messages, "max_tokens": row["turn_tokens"]}
        (choice,) = json.loads(post(base_url, api_key, "/chat/completions", request))["choices"]
        messages.append({"role": "assistant", "content": choice["message"]["content"]})
    with open(row["waits_file"], "a") as waits:
        print(waited, file=waits)
    return {"reward": len(messages[-1]["content"]) % 2}


def stream(base_url: str, api_key: str, prompt_ids: list[int], new_tokens: int) -> int:
    """Returns the number of tokens that the server says it has drawn."""
    request = {
        "prompt": prompt_ids,
        "max_tokens": new_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    *_, usage, _done = post(base_url, api_key, "/completions", request).strip().split(b"\n\n")
    return int(json.loads(usage.removeprefix(b"data:"))["usage"]["completion_tokens"])
