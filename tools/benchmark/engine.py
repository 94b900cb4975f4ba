"""Runs a workload through the real coordinator."""

import json
import subprocess
import sys
from pathlib import Path

from benchmark.shapes import Config, random_model
from benchmark.workloads import Workload


def job_for(workload: Workload, folder: Path, steps: int) -> Config:
    """Returns the run.json, having written the models' folders and the prompts."""
    job: Config = {
        "task": workload.task,
        "device": workload.device,
        "ranks_per_node": 1,
        "model": random_model(folder, workload.policy),
        "data": {"train": str(folder / "prompts.jsonl")},
        "generation": {
            "max_new_tokens": workload.new_tokens,
            "samples_per_prompt": workload.group,
            "ignore_eos": True,
            "stop": [workload.stop] if workload.stop else [],
        },
    }
    rows = [ids for step in range(steps) for ids in workload.prompt_ids(step)]
    lines = [json.dumps({"prompt_ids": ids}) + "\n" for ids in rows]
    (folder / "prompts.jsonl").write_text("".join(lines))
    if workload.task == "generate":
        return job
    reward: Config = {"builtin": "regex", "pattern": "[0-4]$"}  # of about half of the completions
    if workload.critic:
        reward = {"model": random_model(folder, workload.critic)}
    training = {"steps": steps, "batch_size": workload.prompts}
    return job | {"rewards": [reward], "training": training, "checkpoint": {"every": 0}}


def run_job(job: Config, output_dir: Path, command: list[str]) -> list[Config]:
    path = output_dir.with_suffix(".json")
    path.write_text(json.dumps(job | {"output_dir": str(output_dir)}))
    result = subprocess.run([*command, "--config", str(path)], capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stderr)
    return [json.loads(line) for line in (output_dir / "metrics.jsonl").read_text().splitlines()]


def run_steps(workload: Workload, steps: int, folder: Path, command: list[str]) -> list[Config]:
    """Returns each step's metrics. A `generate` job is one step, which includes its warming up."""
    if workload.task == "generate":
        job = job_for(workload, folder, 1)
        lines = [run_job(job, folder / f"job-{step}", command)[0] for step in range(steps)]
    else:
        lines = run_job(job_for(workload, folder, steps), folder / "job", command)
    if any(line.get("logprob_gap") for line in lines):
        sys.exit("error: the sampler and the trainer disagree")
    return lines
