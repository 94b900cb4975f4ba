"""Trains a pretrained model on sums by GRPO, with fresh samples and with stale ones."""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

from benchmark import engine
from benchmark.shapes import Config

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STALENESSES = (0, 2)
SEEDS = (0, 1, 2)
HELD_OUT_ROWS = 1000


def write_sums(folder: Path) -> Config:
    """Returns run.json's `data`."""
    pairs = [(a, b) for a in range(10, 100) for b in range(10, 100)]
    random.Random(0).shuffle(pairs)
    rows = [json.dumps({"prompt": f"What is {a} + {b}?", "answer": a + b}) for a, b in pairs]
    (folder / "eval.jsonl").write_text("\n".join(rows[:HELD_OUT_ROWS]))
    (folder / "train.jsonl").write_text("\n".join(rows[HELD_OUT_ROWS:]))
    return {"train": "train.jsonl", "eval": "eval.jsonl", "chat": True, "max_prompt_tokens": 64}


def job_for(data: Config, staleness: int, seed: int) -> Config:
    return {
        "task": "grpo",
        "model": MODEL,
        "seed": seed,
        "data": data,
        "rewards": [{"builtin": "number"}],
        "generation": {"max_new_tokens": 32, "max_staleness": staleness},
        "training": {"steps": 60, "batch_size": 32, "learning_rate": 1e-5},
        "eval": {"every": 20, "generation": {"temperature": 1, "samples_per_prompt": 1}},
        "checkpoint": {"every": 0},
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/bench-staleness", description=__doc__)
    engine.add_arguments(parser)
    command = engine.command_of(parser.parse_args())
    print("staleness  seed  stale tokens  held-out accuracy, from the start to the end")
    with tempfile.TemporaryDirectory() as name:
        data = write_sums(Path(name))
        for staleness in STALENESSES:
            for seed in SEEDS:
                output_dir = Path(name, f"job-{staleness}-{seed}")
                lines = engine.run_job(job_for(data, staleness, seed), output_dir, command)
                stale = statistics.mean(line.get("stale_fraction", 0) for line in lines)
                evaluations = engine.read_lines(output_dir / "eval.jsonl")
                curve = "  ".join(f"{line['reward']:.3f}" for line in evaluations)
                print(f"{staleness:9}  {seed:4}  {stale:12.0%}  {curve}", flush=True)


if __name__ == "__main__":
    main()
