"""A reward function in TRL's form. It gets each column of the data, here `words`, by name."""


def word_count(
    completions: list[list[dict[str, str]]], words: list[int], **_: object
) -> list[float]:
    """0 for an answer of as many words as the row asks for, and 1 less for each word off."""
    return [
        -abs(len(messages[-1]["content"].split()) - wanted)
        for messages, wanted in zip(completions, words, strict=True)
    ]
