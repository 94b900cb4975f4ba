"""Turns the UCI "Sentiment Labelled Sentences" folder into the JSON Lines that run.json reads.

The sentences were labelled by Kotzias et al., "From Group to Individual Labels using Deep
Features", KDD 2015.
"""

import argparse
import json
import random
import sys
from collections.abc import Iterable
from pathlib import Path

FILES = ("amazon_cells_labelled.txt", "imdb_labelled.txt", "yelp_labelled.txt")
HELD_OUT_PAIRS_PER_FILE = 80
HELD_OUT_PROMPTS = 200
PROMPT_WORDS = 3

Pair = tuple[str, str]  # a positive sentence, then a negative one


def read_pairs(path: Path, seen: set[str], generator: random.Random) -> list[Pair]:
    """Pairs one file's sentences at random, leaving out those in `seen`, and adds them to it."""
    by_label: dict[str, list[str]] = {"1": [], "0": []}
    # Not splitlines(), which would also break at the U+0085 inside two of the sentences.
    lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        *words, label = line.split()
        if not words or label not in by_label:
            raise ValueError(f"{path}, line {number}: expected a sentence, a tab, and 0 or 1")
        sentence = " ".join(words)
        letters = "".join(filter(str.isalnum, sentence.casefold()))
        if letters not in seen:
            seen.add(letters)
            by_label[label].append(sentence)
    for sentences in by_label.values():
        generator.shuffle(sentences)
    pairs = list(zip(by_label["1"], by_label["0"], strict=False))
    if len(pairs) <= HELD_OUT_PAIRS_PER_FILE:
        raise ValueError(f"{path}: {len(pairs)} sentences of the rarer label are too few")
    return pairs


def sentences_of(pairs: list[Pair]) -> list[str]:
    return [sentence for pair in pairs for sentence in pair]


def prompts_of(pairs: list[Pair]) -> list[str]:
    """The distinct openings of the sentences that are at least twice as long as a prompt."""
    split = (sentence.split() for sentence in sentences_of(pairs))
    openings = (words[:PROMPT_WORDS] for words in split if len(words) >= 2 * PROMPT_WORDS)
    return list(dict.fromkeys(" ".join(opening) for opening in openings))


def write_rows(path: Path, rows: Iterable[dict[str, str]]) -> None:
    lines = [json.dumps(row) + "\n" for row in rows]
    path.write_text("".join(lines), encoding="utf-8")
    print(f"{path}: {len(lines)} rows")


def prepare(source: Path, output: Path) -> None:
    generator = random.Random(0)
    seen: set[str] = set()
    train: list[Pair] = []
    held_out: list[Pair] = []
    for name in FILES:
        pairs = read_pairs(source / name, seen, generator)
        held_out += pairs[:HELD_OUT_PAIRS_PER_FILE]
        train += pairs[HELD_OUT_PAIRS_PER_FILE:]
    generator.shuffle(held_out)

    # Different sentences can open alike, and PPO must not practise on a held-out prompt.
    held_out_prompts = prompts_of(held_out)[:HELD_OUT_PROMPTS]
    reserved = {prompt.casefold() for prompt in held_out_prompts}
    train_prompts = [prompt for prompt in prompts_of(train) if prompt.casefold() not in reserved]

    output.mkdir(parents=True, exist_ok=True)
    write_rows(output / "sentences.jsonl", ({"text": text} for text in sentences_of(train)))
    for name, pairs in (("pairs.jsonl", train), ("held-out-pairs.jsonl", held_out)):
        write_rows(output / name, ({"chosen": good, "rejected": bad} for good, bad in pairs))
    write_rows(output / "prompts.jsonl", ({"prompt": text} for text in train_prompts))
    write_rows(output / "held-out-prompts.jsonl", ({"prompt": text} for text in held_out_prompts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=f"the folder that holds {', '.join(FILES)}")
    try:
        prepare(parser.parse_args().folder, Path(__file__).parent / "data")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}\nhint: name the unzipped folder that holds {', '.join(FILES)}")


if __name__ == "__main__":
    main()
