"""Trains language models with Baton, from a script or a notebook.

A job is a dict with the keys of run.json, in which rows may stand for files, and functions or
classes for their names. See docs/python.md.
"""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._coordinator import run_coordinator
from ._errors import Error, Interrupted
from ._inputs import Inputs
from ._job import output_dir_of, results_dir_of, translate
from ._run import Run

__all__ = ["Error", "Interrupted", "Run", "plan", "preview", "train"]


def train(config: Mapping[str, Any]) -> Run:
    """Runs the job, or resumes it, and returns its results; of a pipeline, its last job's.

    A job that fails raises `Error`. An interrupt writes a checkpoint, and then raises
    `Interrupted`.
    """
    output_dir = output_dir_of(config)
    before = _sizes_of_journals(output_dir)
    with Inputs(output_dir / "python") as inputs:
        try:
            run_coordinator(translate(config, inputs))
        finally:
            has_started = _sizes_of_journals(output_dir) != before
            if not has_started:  # it was refused, or was finished already
                inputs.restore()
        if has_started:
            inputs.remove_unused()
    return Run(results_dir_of(config))


def preview(config: Mapping[str, Any], rows: int = 3) -> None:
    """Prints the first rows as the model will see them, and loads no weights."""
    _describe(config, f"--preview={rows}")


def plan(config: Mapping[str, Any]) -> None:
    """Checks the job, and prints its steps and the memory that it needs."""
    _describe(config, "--plan")


def _sizes_of_journals(output_dir: Path) -> dict[Path, int]:
    paths = [*output_dir.glob("events.jsonl"), *output_dir.glob("*/events.jsonl")]
    return {path: path.stat().st_size for path in paths}


def _describe(config: Mapping[str, Any], option: str) -> None:
    output_dir_of(config)
    with tempfile.TemporaryDirectory() as folder, Inputs(Path(folder)) as inputs:
        run_coordinator(translate(config, inputs), option)
