"""A job's results."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from ._errors import Error


class Run:
    """Reads an `output_dir` afresh at each use, so its job may be finished, stopped or running."""

    __module__ = "baton"

    def __init__(self, output_dir: str | os.PathLike[str]) -> None:
        self.output_dir = Path(output_dir).expanduser().absolute()
        if not (self.output_dir / "run.json").is_file():
            raise Error(f"no job has run in {self.output_dir}", "a pipeline's are output_dir/NAME")

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One for each step."""
        return self._lines("metrics.jsonl")

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        return self._lines("eval.jsonl")

    @property
    def samples(self) -> list[dict[str, Any]]:
        return self._lines("samples.jsonl")

    @property
    def final(self) -> Path:
        """The trained model's folder, which `transformers` loads."""
        folder = self.output_dir / "final"
        if not folder.is_dir():
            raise Error(f"there is no {folder}", "only a job that trains has one, once it ends")
        return folder

    def _lines(self, name: str) -> list[dict[str, Any]]:
        path = self.output_dir / name
        *whole, _unfinished = (path.read_bytes() if path.exists() else b"").split(b"\n")
        return [json.loads(line) for line in whole]

    def __repr__(self) -> str:
        return f"baton.Run({str(self.output_dir)!r})"
