"""Delivers a job's figures to one tracker, through the client that the user has installed.

Standard input has {"step", "figures"} for each line that earlier starts have kept, {"begin"}, the
same for each new line, and {"end": "finished", "stopped" or "failed"}. The answers are {"place"},
{"warning"}, and {"error", "hint"} when it gives up.

A resumed job repeats the steps after its checkpoint, and no tracker can forget a step. So every
start offers the whole history, and only what the tracker itself turns out to lack is sent.
"""

from __future__ import annotations

import importlib
import json
import os
import queue
import re
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TextIO

from user_code import describe_failure, summarise

DEFAULT_PROJECT = "baton"
MAY_HOLD_SECRETS = {"url", "command", "mcp", "kwargs"}


class Line(NamedTuple):
    step: int
    figures: dict[str, float]


class Job:
    """What a tracker is told of the job, and the id by which a later start finds its run."""

    def __init__(self, setup: dict[str, Any]) -> None:
        self.keys = dict(flatten(setup["job"]))
        self.folder = Path(setup["job"]["output_dir"])
        self.name = "/".join(self.folder.parts[-2 if setup["in_pipeline"] else -1 :])
        self.id_file = Path(setup["id_file"])

    def earlier_id(self) -> str | None:
        return self.id_file.read_text().strip() or None if self.id_file.exists() else None

    def keep_id(self, run_id: str) -> None:
        if run_id != self.earlier_id():
            self.id_file.write_text(run_id + "\n")


def flatten(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The keys that have a value, as --set names them."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, inner in value.items():
            if name not in MAY_HOLD_SECRETS:
                yield from flatten(inner, (*path, str(name)))
    elif value is not None:
        yield ".".join(path), value


class Tracker(Protocol):
    place: str  # where people find the run

    def log(self, lines: list[Line]) -> None:
        """In the order of their steps. After a failure they are all offered again."""

    def end(self, outcome: str) -> None: ...


class Wandb:
    """A step is one row, which cannot be added to. It is sent once the next step shows it whole."""

    def __init__(self, job: Job) -> None:
        wandb = importlib.import_module("wandb")
        self.run = wandb.init(
            id=job.earlier_id() or os.urandom(8).hex(),
            resume="allow",
            project=os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT,
            name=os.environ.get("WANDB_NAME") or job.name,
            dir=os.environ.get("WANDB_DIR") or job.folder,
            config=job.keys,
            allow_val_change=True,
            settings=wandb.Settings(console="off"),
        )
        job.keep_id(self.run.id)
        folder = Path(self.run.dir).parent
        self.place = str(self.run.url or folder)
        self.first_step = self.run.step  # the server has those before it
        self.row = Line(0, {})
        if self.run.offline:  # which cannot resume, so this record replaces the earlier ones
            for earlier in set(folder.parent.glob(f"offline-run-*-{self.run.id}")) - {folder}:
                shutil.rmtree(earlier)

    def send_row(self) -> None:
        if self.row.figures and self.row.step >= self.first_step:
            self.run.log(self.row.figures, step=self.row.step, commit=True)

    def log(self, lines: list[Line]) -> None:
        for line in lines:
            if line.step > self.row.step:
                self.send_row()
                self.row = Line(line.step, {})
            if line.step == self.row.step:
                self.row.figures.update(line.figures)

    def end(self, outcome: str) -> None:
        if outcome != "stopped" or self.run.offline:  # else resuming may yet add an evaluation
            self.send_row()
        self.run.finish(exit_code=int(outcome != "finished"))


class Mlflow:
    """Each figure is a series of its own, of which the server knows the last step."""

    STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}

    def __init__(self, job: Job) -> None:
        self.mlflow = importlib.import_module("mlflow")
        self.client = self.mlflow.MlflowClient()
        run = self.find_run(job.earlier_id()) or self.create_run(job.name)
        self.id = run.info.run_id
        job.keep_id(self.id)
        self.client.update_run(self.id, status="RUNNING")
        keys = {self.legal(name): str(value) for name, value in job.keys.items()}
        new = keys.keys() - run.data.params.keys()  # a parameter cannot be changed
        params = [self.mlflow.entities.Param(name, keys[name]) for name in new]
        self.client.log_batch(self.id, params=params, synchronous=True)
        self.place = f"run {self.id} of experiment {run.info.experiment_id}"
        self.last_steps: dict[str, int] | None = None

    @staticmethod
    def legal(name: str) -> str:
        """MLflow takes few characters, and nothing that would be odd as a path."""
        parts = re.sub(r"[^\w./ -]", "_", name[:240]).split("/")
        return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)

    def find_run(self, run_id: str | None) -> Any:
        try:
            run = self.client.get_run(run_id) if run_id else None
        except self.mlflow.MlflowException as failure:
            if failure.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def create_run(self, name: str) -> Any:
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if not experiment:
            project = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
            experiment = self.mlflow.set_experiment(project).experiment_id
        return self.client.create_run(experiment, run_name=name)

    def ask_last_steps(self) -> dict[str, int]:
        latest = self.client.get_run(self.id).to_proto().data.metrics
        return {metric.key: metric.step for metric in latest}

    def log(self, lines: list[Line]) -> None:
        last_steps = self.ask_last_steps() if self.last_steps is None else self.last_steps
        self.last_steps = None  # after a failure, only the server knows what has arrived
        now, metrics = int(time.time() * 1000), []
        for line in lines:
            for name, value in line.figures.items():
                key = self.legal(name)
                if line.step > last_steps.get(key, -1):
                    last_steps[key] = line.step
                    metrics.append(self.mlflow.entities.Metric(key, value, now, line.step))
        self.client.log_batch(self.id, metrics=metrics, synchronous=True)
        self.last_steps = last_steps

    def end(self, outcome: str) -> None:
        self.client.set_terminated(self.id, self.STATUSES[outcome])


class Channel:
    """The exchange with the coordinator. A thread reads, so lines gather while a call is slow."""

    def __init__(self) -> None:
        # sys.stdin may have read beyond the setup, so it stays the way in.
        self.output = open(os.dup(1), "w")
        self.messages: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=self.read, args=(sys.stdin,), daemon=True).start()
        sys.stdin = open(os.devnull)  # for a client that would ask for a key

    def read(self, stream: TextIO) -> None:
        for text in stream:
            self.messages.put(text)

    def say(self, answer: dict[str, str]) -> None:
        print(json.dumps(answer), file=self.output, flush=True)

    def take_history(self) -> list[Line]:
        lines = []
        while "begin" not in (message := json.loads(self.messages.get())):
            lines.append(Line(**message))
        return sorted(lines, key=lambda line: line.step)

    def take_news(self, lines: list[Line]) -> str | None:
        """Waits for a message, and appends all the lines that have come. Returns any outcome."""
        while "end" not in (message := json.loads(self.messages.get())):
            lines.append(Line(**message))
            if self.messages.empty():
                return None
        return str(message["end"])


def deliver(tracker: Tracker, channel: Channel) -> None:
    """Outlasts an outage: what has failed is offered again with the next line."""
    lines, outcome, is_failing = channel.take_history(), None, False
    while outcome is None:
        try:
            tracker.log(lines)
            lines, is_failing = [], False
        except Exception as failure:
            if not is_failing:
                channel.say({"warning": f"{summarise(failure)}; trying again at each step"})
            is_failing = True
        outcome = channel.take_news(lines)
    tracker.log(lines)
    tracker.end(outcome)


def print_into(path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with open(path, "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def main(setup: dict[str, Any]) -> None:
    channel, job, name = Channel(), Job(setup), setup["tracker"]
    try:
        print_into(job.folder / "logs" / f"{name}.log")
        tracker: Tracker = Wandb(job) if name == "wandb" else Mlflow(job)
        channel.say({"place": tracker.place})
        deliver(tracker, channel)
    except Exception as failure:
        channel.say(describe_failure(failure, "log.interpreter"))
