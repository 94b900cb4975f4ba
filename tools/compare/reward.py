"""The reward that both engines train on, written as for TRL."""

import re


def short_and_right(
    completions: list[list[dict[str, str]]], answer: list[str], **_: object
) -> list[float | None]:
    """1 if the last number is the answer, less a fiftieth for each character."""
    texts = [completion[0]["content"] for completion in completions]
    return [
        (re.findall(r"\d+", text)[-1:] == [right]) - len(text) / 50
        for text, right in zip(texts, answer, strict=True)
    ]
