"""Runs a workload through the real coordinator."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from benchmark.shapes import Config, random_model
from benchmark.workloads import Workload

LEAST_PERCENT_OF_EXPERTS = 95


def add_arguments(parser: argparse.ArgumentParser) -> None:
    build = Path(os.environ.get("BATON_BUILD", Path(__file__).parents[2] / "build"))
    parser.add_argument("--set", action="append", default=[], help="passed to the coordinator")
    parser.add_argument("--coordinator", default=str(build / "coordinator" / "coordinator"))


def command_of(arguments: argparse.Namespace) -> list[str]:
    return [arguments.coordinator, *(f"--set={setting}" for setting in arguments.set)]


def write_data(workload: Workload, path: Path, steps: int) -> Config:
    """Returns run.json's `data`."""
    rows: list[Config]
    if workload.task == "sft":
        rows = [
            {"text": text} for step in range(steps) for text in workload.texts(step, ended=True)
        ]
    else:
        rows = [{"prompt_ids": ids} for step in range(steps) for ids in workload.prompt_ids(step)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    limit = "max_tokens" if workload.task == "sft" else "max_prompt_tokens"
    return {"train": str(path), limit: workload.prompt_tokens, "too_long": "error"}


def job_for(workload: Workload, folder: Path, steps: int) -> Config:
    """Returns the run.json, having written the models' folders and the data."""
    job: Config = {
        "task": workload.task,
        "device": workload.device,
        "ranks_per_node": 1,
        "model": random_model(folder, workload.policy),
        "data": write_data(workload, folder / "rows.jsonl", steps),
    }
    if workload.lora_rank:
        job["model"]["lora"] = {"rank": workload.lora_rank}
    if workload.task != "sft":
        job["generation"] = {
            "max_new_tokens": workload.new_tokens,
            "samples_per_prompt": workload.group,
            "ignore_eos": True,
            "stop": [workload.stop] if workload.stop else [],
        }
    if workload.task != "generate":
        job["training"] = {"steps": steps, "batch_size": workload.prompts}
        job["checkpoint"] = {"every": 0}
    if workload.critic:
        job["rewards"] = [{"model": random_model(folder, workload.critic)}]
    elif workload.task == "grpo":
        job["rewards"] = [{"builtin": "regex", "pattern": "[0-4]$"}]  # about half of the samples
    return job


def read_lines(path: Path) -> list[Config]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def check_experts_touched(terminal: str) -> None:
    """Rows that all choose the same few experts would flatter the time."""
    for percent in re.findall(r"^experts +a decoding step read ([\d.]+)%", terminal, re.MULTILINE):
        print(f"  a decoding step read {percent}% of the experts", flush=True)
        if float(percent) < LEAST_PERCENT_OF_EXPERTS:
            sys.exit(f"error: the workload must read at least {LEAST_PERCENT_OF_EXPERTS}%")


def run_coordinator(command: list[str], stop_after: int | None) -> tuple[int, str]:
    """Returns the exit status, and what was written to the terminal."""
    terminal = ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as coordinator:
        for line in coordinator.stderr or []:
            terminal += line
            if stop_after and re.match(rf"step +{stop_after}/", line):
                coordinator.terminate()
    return coordinator.returncode, terminal


def run_job(
    job: Config, output_dir: Path, command: list[str], stop_after: int | None = None
) -> list[Config]:
    """Returns the metrics of the whole job, or of the steps that it is stopped after."""
    path, metrics = output_dir.with_suffix(".json"), output_dir / "metrics.jsonl"
    path.write_text(json.dumps(job | {"output_dir": str(output_dir)}))
    status, terminal = run_coordinator([*command, "--config", str(path)], stop_after)
    if status and not (stop_after and status == 128 + signal.SIGTERM):
        sys.exit(terminal)
    check_experts_touched(terminal)
    return read_lines(metrics)[:stop_after]


def run_steps(workload: Workload, steps: int, folder: Path, command: list[str]) -> list[Config]:
    """Returns each step's metrics. A `generate` job is one step, which includes its warming up."""
    if workload.task == "generate":
        job = job_for(workload, folder, 1)
        lines = [run_job(job, folder / f"job-{step}", command)[0] for step in range(steps)]
    elif not workload.stop:  # a job that ended would export its model, of up to 61 GB
        lines = run_job(job_for(workload, folder, steps + 1), folder / "job", command, steps)
    else:  # a further step's samples would be begun, and not counted
        lines = run_job(job_for(workload, folder, steps), folder / "job", command)
    if any(line.get("logprob_gap") for line in lines):
        sys.exit("error: the sampler and the trainer disagree")
    return lines
