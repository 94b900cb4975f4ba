"""Measures and draws the learning curves of docs/algorithms.md.

GRPO runs in Baton and in TRL with the same rows, settings and reward function. DPO runs in Baton on
hh-rlhf. A run that has finished is not repeated.
"""

import argparse
import gzip
import json
import shutil
import subprocess
import sys
import zlib
from pathlib import Path
from statistics import mean
from typing import Any

from chart import Curve, Panel, draw

HERE = Path(__file__).resolve().parent
SEEDS = (1, 2, 3)
LAST_STEPS = 5
COLOURS = {"Baton": "#0969da", "TRL": "#bc4c00"}

Row = dict[str, Any]


def read_lines(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path: Path, rows: list[Row]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sum_row(a: int, b: int) -> Row:
    system = {"role": "system", "content": "Be brief."}
    question = {"role": "user", "content": f"What is {a}+{b}?"}
    return {"prompt": [system, question], "answer": str(a + b)}


def is_held_out(pair: Row) -> bool:
    """Goes by the opening question, because hh-rlhf has a pair for each turn of a conversation."""
    question = pair["chosen"].split("\n\nAssistant:")[0]
    return zlib.crc32(question.encode()) % 3 == 0


def run_baton(coordinator: Path, job: str, output: Path, settings: Row) -> None:
    if (output / "final").exists():
        return
    shutil.rmtree(output, ignore_errors=True)
    command = [str(coordinator), "--config", str(HERE / job)]
    for key, value in (settings | {"output_dir": output}).items():
        command += ["--set", f"{key}={value}"]
    subprocess.run(command, check=True)


def run_trl(rows: Path, seed: int, output: Path) -> None:
    if not (output / "metrics.jsonl").exists():
        subprocess.run([sys.executable, HERE / "train_trl.py", rows, str(seed), output], check=True)


def compare_grpo(coordinator: Path, output: Path) -> Panel:
    sums = [sum_row(a, b) for a in range(10) for b in range(10)]
    rows = write_lines(output / "sums.jsonl", sums)
    for seed in SEEDS:
        settings = {"seed": seed, "data.train": rows}
        run_baton(coordinator, "grpo.json", output / f"baton-{seed}", settings)
        run_trl(rows, seed, output / f"trl-{seed}")

    curves = []
    for engine, colour in COLOURS.items():
        files = [output / f"{engine.lower()}-{seed}" / "metrics.jsonl" for seed in SEEDS]
        runs = [[line["reward"] for line in read_lines(file)] for file in files]
        average = [mean(step) for step in zip(*runs, strict=True)]
        curves += [Curve(run, colour) for run in runs] + [Curve(average, colour, engine)]
        ends = ", ".join(f"{mean(run[-LAST_STEPS:]):.2f}" for run in runs)
        print(
            f"{engine}: reward {average[0]:.2f} at step 1, {mean(average):.2f} over all steps, "
            f"{mean(average[-LAST_STEPS:]):.2f} over the last {LAST_STEPS} (by seed: {ends})"
        )
    return Panel("GRPO: reward", curves, low=-1, high=1)


def measure_dpo(coordinator: Path, output: Path, source: Path) -> Panel:
    with gzip.open(source, "rt", encoding="utf-8") as file:
        pairs = [json.loads(line) for line in file]
    settings = {
        "data.train": write_lines(output / "train.jsonl", [p for p in pairs if not is_held_out(p)]),
        "data.eval": write_lines(output / "eval.jsonl", [p for p in pairs if is_held_out(p)]),
    }
    run_baton(coordinator, "dpo.json", output / "dpo", settings)

    last = read_lines(output / "dpo" / "eval.jsonl")[-1]
    print(f"DPO: held-out accuracy {last['accuracy']:.3f}, loss {last['loss']:.3f}")
    steps = [line["accuracy"] for line in read_lines(output / "dpo" / "metrics.jsonl")]
    curves = [
        Curve(steps, COLOURS["Baton"]),
        Curve([0.5] * len(steps), "#57606a", "chance"),
        Curve([last["accuracy"]] * len(steps), COLOURS["Baton"], "held out, at the end"),
    ]
    return Panel("DPO: accuracy on each new batch", curves, low=0, high=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="hh-rlhf's harmless-base/test.jsonl.gz")
    parser.add_argument("--coordinator", type=Path, default=Path("build/coordinator/coordinator"))
    parser.add_argument("--output", type=Path, default=Path("runs/compare"))
    arguments = parser.parse_args()
    coordinator, output = arguments.coordinator, arguments.output
    output.mkdir(parents=True, exist_ok=True)
    panels = [compare_grpo(coordinator, output), measure_dpo(coordinator, output, arguments.pairs)]
    (output / "learning.svg").write_text(draw(panels), encoding="utf-8")


if __name__ == "__main__":
    main()
