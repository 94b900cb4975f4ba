"""An agent written with the `openai` client. It knows nothing of Baton."""

import re
from typing import Any

from openai import OpenAI
from openai.types.chat import ChatCompletionMessageParam

ATTEMPTS = 3


def solve(row: dict[str, Any], base_url: str, api_key: str, model: str) -> dict[str, float]:
    """Lets the model try again after a wrong answer. An earlier success is worth more."""
    messages: list[ChatCompletionMessageParam] = [{"role": "user", "content": row["prompt"]}]
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for attempt in range(1, ATTEMPTS + 1):
            reply = client.chat.completions.create(model=model, messages=messages, max_tokens=96)
            text = reply.choices[0].message.content or ""
            if re.findall(r"-?\d+", text)[-1:] == [str(row["answer"])]:
                return {"reward": 1 / attempt, "solved": 1}
            messages.append({"role": "assistant", "content": text})
            messages.append({"role": "user", "content": "That is wrong. Try again."})
    return {"reward": 0, "solved": 0}
