"""Trains with Baton and with TRL, and draws the learning curves of docs/algorithms.md."""

import argparse
from pathlib import Path

import dpo
import grpo
from chart import draw
from training import Runs

TASKS = ["grpo", "dpo"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="hh-rlhf's harmless-base/test.jsonl.gz")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--coordinator", type=Path, default=Path("build/coordinator/coordinator"))
    parser.add_argument("--output", type=Path, default=Path("runs/compare"))
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    panels = []
    for task in arguments.tasks:
        runs = Runs(task, arguments.seeds, arguments.coordinator, arguments.output)
        panels.append(grpo.compare(runs) if task == "grpo" else dpo.compare(runs, arguments.pairs))
    (arguments.output / "learning.svg").write_text(draw(panels), encoding="utf-8")


if __name__ == "__main__":
    main()
