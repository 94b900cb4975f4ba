"""DPO on hh-rlhf, with the same pairs and settings."""

import gzip
import json
import zlib
from pathlib import Path
from statistics import mean

from chart import Panel
from training import COLOURS, HERE, Row, Runs, write_lines
from transformers import AutoTokenizer

ANSWER = "\n\nAssistant:"


def is_held_out(pair: Row) -> bool:
    """Goes by the opening question, because hh-rlhf has a pair for each turn of a conversation."""
    question = pair["prompt"].split(ANSWER)[0]
    return zlib.crc32(question.encode()) % 3 == 0


def read_pairs(source: Path, job: Row) -> list[Row]:
    """Those that neither engine would truncate, with the prompt given so that neither finds it."""
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    pairs = []
    with gzip.open(source, "rt", encoding="utf-8") as file:
        for row in map(json.loads, file):
            prompt = row["chosen"][: row["chosen"].rindex(ANSWER) + len(ANSWER)]
            answers = {side: row[side].removeprefix(prompt) for side in ("chosen", "rejected")}
            fits = all(len(tokenizer.encode(row[side])) < job["data"]["max_tokens"] for side in row)
            if (
                fits
                and row["rejected"].startswith(prompt)
                and all(map(str.strip, answers.values()))
            ):
                pairs.append({"prompt": prompt, **answers})
    return pairs


def compare(runs: Runs, source: Path) -> Panel:
    job = json.loads((HERE / "dpo.json").read_text())
    pairs = read_pairs(source, job)
    train = [pair for pair in pairs if not is_held_out(pair)]
    del train[: len(train) % job["training"]["batch_size"]]
    held_out = [pair for pair in pairs if is_held_out(pair)]
    runs.train(
        write_lines(runs.output / "train.jsonl", train),
        write_lines(runs.output / "held-out.jsonl", held_out),
    )
    print(f"DPO trained on {len(train)} pairs. On {len(held_out)} others:")
    for engine in COLOURS:
        for key in ("accuracy", "loss"):
            ends = [values[-1] for values in runs.values(engine, "eval.jsonl", key)]
            by_seed = ", ".join(f"{end:.3f}" for end in ends)
            print(f"{engine}: {key} {mean(ends):.3f} (by seed: {by_seed})")
    return Panel("DPO: accuracy on each new batch", runs.curves("accuracy"), low=0, high=1)
