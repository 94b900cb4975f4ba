"""Runs one job in Baton and in TRL for each seed. A run that has finished is not repeated."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from chart import Curve

HERE = Path(__file__).resolve().parent
COLOURS = {"Baton": "#0969da", "TRL": "#bc4c00"}

Row = dict[str, Any]


def read_lines(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path: Path, rows: list[Row]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@dataclass(frozen=True)
class Runs:
    """The job is TASK.json, and TASK_trl.py runs it in TRL."""

    task: str
    seeds: list[int]
    coordinator: Path
    output: Path

    def folder(self, engine: str, seed: int) -> Path:
        return self.output / f"{self.task}-{engine.lower()}-{seed}"

    def train(self, train: Path, held_out: Path | None = None) -> None:
        data = {"data.train": train} | ({"data.eval": held_out} if held_out else {})
        for seed in self.seeds:
            self.run_baton(seed, data)
            self.run_trl(seed, list(data.values()))

    def run_baton(self, seed: int, data: dict[str, Path]) -> None:
        folder = self.folder("Baton", seed)
        if (folder / "final").exists():
            return
        shutil.rmtree(folder, ignore_errors=True)
        command = [str(self.coordinator), "--config", str(HERE / f"{self.task}.json")]
        for key, value in {**data, "seed": seed, "output_dir": folder}.items():
            command += ["--set", f"{key}={value}"]
        subprocess.run(command, check=True)

    def run_trl(self, seed: int, data: list[Path]) -> None:
        folder, script = self.folder("TRL", seed), HERE / f"{self.task}_trl.py"
        if not (folder / "metrics.jsonl").exists():
            subprocess.run([sys.executable, script, str(seed), folder, *data], check=True)

    def values(self, engine: str, file: str, key: str) -> list[list[float]]:
        """For each seed, that key of each line."""
        files = [self.folder(engine, seed) / file for seed in self.seeds]
        return [[line[key] for line in read_lines(path)] for path in files]

    def curves(self, key: str) -> list[Curve]:
        """Each seed's metric by step, and each engine's mean."""
        curves = []
        for engine, colour in COLOURS.items():
            seeds = self.values(engine, "metrics.jsonl", key)
            curves += [Curve(values, colour) for values in seeds]
            curves.append(Curve([mean(step) for step in zip(*seeds, strict=True)], colour, engine))
        return curves
