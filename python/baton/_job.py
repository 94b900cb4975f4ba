"""Turns a job that holds Python's objects into the JSON that the coordinator takes.

It checks nothing that the coordinator checks: what it does not recognise goes through as it is.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._errors import Error
from ._functions import Functions
from ._inputs import Inputs
from ._rows import store_rows, to_json

ROWS_KEYS = ("train", "eval", "pretrain")
LISTS_OF_CODE = ("rewards", "tools")
SINGLE_CODE = ("environment", "agent")


def output_dir_of(config: Mapping[str, Any]) -> Path:
    if not isinstance(config, Mapping):
        raise Error(
            f"a job is a dict, not {config!r:.80}",
            "load a file with json or yaml, or run: coordinator --config FILE",
        )
    folder = config.get("output_dir")
    if not folder or not isinstance(folder, (str, os.PathLike)):
        raise Error("output_dir must be a path", 'add "output_dir": "runs/NAME"')
    text = os.fspath(folder)
    return Path(os.path.expanduser(text) if text.startswith("~/") else text).absolute()


def results_dir_of(config: Mapping[str, Any]) -> Path:
    pipeline = config.get("pipeline")
    return output_dir_of(config) / str(pipeline[-1]["name"] if pipeline else "")


def with_default(section: Any, key: str, value: Any) -> Any:
    if section is None:
        return {key: value}
    if isinstance(section, Mapping) and section.get(key) is None:
        return {**section, key: value}
    return section


def name_code(entry: Any, functions: Functions) -> Any:
    """A function stands for {"python": function}."""
    entry = {"python": entry} if callable(entry) else entry
    if isinstance(entry, Mapping) and callable(entry.get("python")):
        return {**entry, "python": functions.add(entry["python"])}
    return entry


def has_key(section: Any, key: str) -> bool:
    return isinstance(section, Mapping) and bool(section.get(key))


def translate_job(config: Any, inputs: Inputs, functions: Functions) -> Any:
    if not isinstance(config, Mapping):
        return config
    job = dict(config)
    if isinstance(job.get("data"), Mapping):
        job["data"] = {
            key: store_rows(value, f"data.{key}", inputs) if key in ROWS_KEYS else value
            for key, value in job["data"].items()
        }
    for key in LISTS_OF_CODE:
        entries = [job[key]] if callable(job.get(key)) else job.get(key)
        if isinstance(entries, (list, tuple)):
            job[key] = [name_code(entry, functions) for entry in entries]
    for key in SINGLE_CODE:
        if key in job:
            job[key] = name_code(job[key], functions)
    if isinstance(job.get("rewards"), list):
        job["rewards"] = [
            with_default(one, "interpreter", sys.executable) if has_key(one, "python") else one
            for one in job["rewards"]
        ]
    return job


def translate(config: Mapping[str, Any], inputs: Inputs) -> bytes:
    """Leaves `config` as it is. The user's code and trackers run in this Python by default."""
    functions = Functions(inputs)
    top = translate_job(config, inputs, functions)
    jobs = [top]
    if isinstance(top.get("pipeline"), (list, tuple)):
        top["pipeline"] = [translate_job(job, inputs, functions) for job in top["pipeline"]]
        jobs += [job for job in top["pipeline"] if isinstance(job, Mapping)]
    if any(job.get(key) for job in jobs for key in ("tools", *SINGLE_CODE)):
        top["episodes"] = with_default(top.get("episodes"), "interpreter", sys.executable)
    if any(has_key(job.get("log"), "trackers") for job in jobs):
        top["log"] = with_default(top.get("log"), "interpreter", sys.executable)
    for key, value in top.items():
        try:
            json.dumps(value, default=to_json, allow_nan=False)
        except (TypeError, ValueError) as failure:
            hint = "a model is a folder or a hub name; save_pretrained makes a folder"
            raise Error(f"{key}: {failure}", hint if key == "model" else "") from None
    functions.store()
    return json.dumps(top, default=to_json).encode()
