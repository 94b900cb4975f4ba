#!/usr/bin/env python3
"""Prints what users of a build can rely on, one fact to a line.

usage: tests/releases/interface.py BUILD

The facts come from running the build's programs: its keys, defaults, flags, output files, output
fields and fault points. A later build keeps a release's interface if it prints all the same lines.
"""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

Json = Any
Facts = Iterator[str]

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
DEADLINE_SECONDS = 100  # tells a hang from a slow machine
PROGRAMS = ["coordinator/coordinator", "gend/gend", "tools/inspect"]
TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}

# The sections of a resolved run.json in which a default can depend on the task.
TASK_SECTIONS = ["training", "algorithm", "generation"]
PLANNED_KEYS = ["training.micro_batch_tokens", "training.recompute"]

# Gives the reward "judge" another number beside its value.
JUDGE = """while read -r line; do echo '{"reward": '$((${#line} % 3))', "extra": 1}'; done"""
PAIRS: Json = {"data": {"train": "data/pairs.jsonl"}, "training": {"steps": 1}}
GENERATE: Json = {
    "data": {"train": "data/prompts.jsonl", "max_prompt_tokens": 96},
    "generation": {"max_new_tokens": 4},
    "rewards": [{"builtin": "regex", "pattern": "[a-m]"}],
}
RL: Json = GENERATE | {"training": {"steps": 1, "batch_size": 4}}
HELD_OUT: Json = {"data.eval_fraction": 0.25}
# For each task, a run.json that leaves its defaults alone, and settings that bring out more fields.
TASKS: dict[str, tuple[Json, Json]] = {
    "sft": (PAIRS | {"data": {"train": "data/answers.jsonl"}}, HELD_OUT | {"dtype": "fp16"}),
    "reward": (PAIRS, HELD_OUT),
    "dpo": (PAIRS, HELD_OUT),
    "ppo": (RL, {"model.lora.rank": 2, "training.ema": 0.9}),
    "grpo": (
        RL,
        HELD_OUT
        | {"eval.pass_at": [1], "generation.top_k": 50}
        | {"rewards.1": {"name": "judge", "command": ["sh", "-c", JUDGE]}},
    ),
    **{task: (RL, {}) for task in ["dapo", "dr_grpo", "gspo", "rloo", "reinforce++"]},
    "generate": (GENERATE, {"eval.pass_at": [1]}),
    "score": ({"data": {"train": "data/answers.jsonl"}, "rewards": GENERATE["rewards"]}, {}),
    "export": ({}, {}),
}

FAULT_POINTS = [
    *(f"step-2.{place}" for place in ["begin", "manifest", "commit"]),
    *(f"step-2.{model}.{at}" for model in ["policy", "critic"] for at in ["write", "written"]),
    *(f"turn-1.{message}" for message in "open opened grant recall returned close closed".split()),
    "step-1.remove",
    "version-1.applied",
]


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True, timeout=DEADLINE_SECONDS)


def until(condition: Callable[[], Json]) -> Json:
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited in vain at line {condition.__code__.co_firstlineno}")
        time.sleep(0.01)
    return result


class Job:
    """A job on the CPU, which writes to the folder `name` of the working directory."""

    def __init__(self, build: Path, name: str, config: Json, settings: Json) -> None:
        self.build, self.output, self.faults = build, Path(name), Path(f"{name}.faults")
        self.faults.mkdir()
        shared = {"model": "models/llama", "device": "cpu", "output_dir": name}
        Path(f"{name}.json").write_text(json.dumps(shared | config))
        self.command = [str(build / "coordinator/coordinator"), "--config", f"{name}.json"]
        self.command += [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]

    def arm(self, point: str, signal_number: int) -> None:
        (self.faults / point).write_text(f"{signal_number:d}")

    def start(self) -> subprocess.Popen[bytes]:
        environment = os.environ | {"BATON_FAULTS": str(self.faults.resolve())}
        return subprocess.Popen(self.command, env=environment, stdout=sys.stderr)

    def run(self) -> "Job":
        if status := self.start().wait():
            raise subprocess.CalledProcessError(status, self.command)
        return self

    def lines(self, log: str) -> list[Json]:
        path = self.output / log
        whole_lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in whole_lines]

    def inspect(self, within: str = "") -> Json:
        return json.loads(output_of(self.build / "tools/inspect", self.output / within, "--json"))


def fields(prefix: str, value: Json, path: str = "") -> Facts:
    """The name of everything in `value`, and its type unless it is null."""
    if path:
        yield f"{prefix} {path}"
    if path and value is not None:
        yield f"{prefix} {path} is {TYPE_NAMES[type(value)]}"
    if isinstance(value, dict):
        for key, member in value.items():
            yield from fields(prefix, member, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for item in value:
            yield from fields(prefix, item, f"{path}[]")


def keys(schema: Json, path: str) -> Facts:
    types = schema.get("type", [])
    for name in [types] if isinstance(types, str) else types:
        yield f"key {path} takes {name}"
    for choice in schema.get("enum", []):
        yield f"key {path} takes {json.dumps(choice)}"
    if "default" in schema:
        yield f"key {path} defaults to {json.dumps(schema['default'])}"
    if "$ref" in schema:
        yield f"key {path} is as {schema['$ref']}"
    for alternative in schema.get("anyOf", []):
        yield from keys(alternative, path)
    if "items" in schema:
        yield from keys(schema["items"], f"{path}[]")
    for key, member in schema.get("properties", {}).items():
        yield from keys(member, f"{path}.{key}")


def schema_facts(build: Path) -> Facts:
    schema = json.loads(output_of(build / "coordinator/coordinator", "--schema"))
    for key, member in schema["properties"].items():
        yield from keys(member, key)


def flag_facts(build: Path) -> Facts:
    """Tries each flag that --help names. getopt says if it lacks a value, or is unknown."""
    for program in (build / name for name in PROGRAMS):
        for flag in set(re.findall(r"--[a-z-]+", output_of(program, "--help"))):
            said = subprocess.run(
                [program, flag], capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"}
            ).stderr
            if "unrecognized option" not in said:
                value = " VALUE" if "requires an argument" in said else ""
                yield f"flag {program.name} {flag}{value}"


def event_facts(job: Job) -> Facts:
    for line in job.lines("events.jsonl"):
        yield from fields(f"event {line['event']}", line)
        if line["event"] == "state":
            yield f"event state {line['state']}"


def task_facts(build: Path, task: str) -> Facts:
    config, settings = TASKS[task]
    job = Job(build, task, config | {"task": task}, settings).run()
    resolved = json.loads((job.output / "run.json").read_text())
    for section in TASK_SECTIONS:
        for key, value in resolved.get(section, {}).items():
            if f"{section}.{key}" not in PLANNED_KEYS and not isinstance(value, dict):
                yield f"resolved {task} {section}.{key} {json.dumps(value)}"
    for path in [*job.output.iterdir(), *job.output.glob("final*/*"), *job.output.glob("logs/*")]:
        yield f"file {task} {path.relative_to(job.output)}"
    # The other presets write what grpo does.
    for log in ["metrics.jsonl", "samples.jsonl", "eval.jsonl"] if config != RL or settings else []:
        for line in job.lines(log):
            yield from fields(f"field {task} {log}", line)
    yield from event_facts(job)


def checkpoint_facts(build: Path) -> Facts:
    """Arms every fault point with a harmless signal. One that is reached removes its file."""
    settings = {"training.steps": 2, "checkpoint": {"every": 1, "keep": 1}, "model.lora.rank": 2}
    job = Job(build, "saving", RL | {"task": "ppo"}, settings)
    for point in FAULT_POINTS:
        job.arm(point, signal.SIGCONT)
    job.run()
    yield from (f"fault {point}" for point in FAULT_POINTS if not (job.faults / point).exists())
    checkpoint = job.output / "checkpoints/step-2"
    yield from (f"file checkpoint {path.name}" for path in checkpoint.iterdir())
    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    yield from fields("field checkpoint.json", manifest)
    yield from fields("inspect checkpoint", job.inspect("checkpoints/step-2"))
    yield from fields("inspect ended", job.inspect())


def recovery_facts(build: Path) -> Facts:
    """Kills a gend, which is restarted alone, and a shardd, which restarts the job."""
    job = Job(build, "dying", RL | {"task": "grpo"}, {"training.steps": 2, "checkpoint.every": 1})
    job.arm("turn-1.grant", signal.SIGKILL)
    job.arm("step-2.policy.write", signal.SIGKILL)
    yield from event_facts(job.run())


def running_facts(build: Path) -> Facts:
    """Inspects an endless job, attaches a gend to it, and calls it as a node that it lacks."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
    config = RL | {"task": "grpo", "checkpoint": {"every": 0}}
    job = Job(build, "running", config, {"training.steps": 10**6, "cluster.listen": address})
    key = str(job.output / "job.key")
    cluster = {"nodes": 2, "node": 1, "leader": address, "key_file": key}
    node = Job(build, "node", config, {"cluster": cluster})

    def has_event(**members: Json) -> bool:
        return any(members.items() <= line.items() for line in job.lines("events.jsonl"))

    def status_with_a_lease() -> Json:
        status = job.inspect()
        return status if status["models"][0]["leases"] else None

    with ExitStack() as processes:

        def stop_at_the_end(process: subprocess.Popen[bytes]) -> None:
            processes.enter_context(process)
            processes.callback(process.terminate)

        stop_at_the_end(job.start())
        until(lambda: job.lines("metrics.jsonl"))
        status = until(status_with_a_lease)
        stop_at_the_end(node.start())
        until(lambda: has_event(event="refusal"))
        stop_at_the_end(subprocess.Popen([build / "gend/gend", "--attach", address, "--key", key]))
        until(lambda: has_event(event="join", attached=True))

    # Whether these two are null depends on the moment, as does any event that stopping causes.
    unsteady = re.compile(r"\.(activity|waiting_for) is ")
    yield from (fact for fact in fields("inspect running", status) if not unsteady.search(fact))
    yield from (fact for fact in event_facts(job) if fact.split()[1] in ("join", "refusal"))


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    build = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("models").symlink_to(FIXTURES / "models")
        Path("data").symlink_to(FIXTURES / "jobs")
        facts = {*schema_facts(build), *flag_facts(build)}
        for task in TASKS:
            facts.update(task_facts(build, task))
        facts.update(checkpoint_facts(build), recovery_facts(build), running_facts(build))
    # A field's type implies the field.
    facts -= {fact.split(" is ")[0] for fact in facts if " is " in fact}
    print("\n".join(sorted(facts)))


if __name__ == "__main__":
    main()
