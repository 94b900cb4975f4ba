"""Two nodes over NCCL, and an attachment, on a GPU that they share."""

import json
import os
import signal
import subprocess

import pytest
from baton import BUILD, free_port, read_lines, run, until
from benchmark.shapes import random_model
from gpu import needs_gpu, write_prompts

pytestmark = needs_gpu

WEIGHTS = "final/model.safetensors"


def grpo(folder, steps, **others):
    return (
        dict(
            task="grpo",
            device="cuda",
            ranks_per_node=1,
            memory_gb=8,
            model=random_model(folder, "opt-125m"),
            rewards=[dict(builtin="regex", pattern="[0-4]$")],
            data=dict(train=write_prompts(folder / "rows.jsonl", range(3, 131, 4))),
            generation=dict(max_new_tokens=192, samples_per_prompt=4),
            training=dict(steps=steps, batch_size=8, learning_rate=1e-4),
            checkpoint=dict(every=0),
            log=dict(samples="all"),
        )
        | others
    )


def start(folder, job, *settings):
    path = folder / "run.json"
    if not path.exists():
        path.write_text(json.dumps(job | dict(output_dir="out"), default=str))
    command = [BUILD / "coordinator" / "coordinator", "--config", path]
    return subprocess.Popen(command + [f"--set={setting}" for setting in settings])


def assert_same(output_dir, calm):
    assert (output_dir / WEIGHTS).read_bytes() == (calm / WEIGHTS).read_bytes()
    metrics = read_lines(output_dir / "metrics.jsonl")
    assert all(line["logprob_gap"] == 0 and line["grad_norm"] > 0 for line in metrics)


def test_two_nodes_give_the_weights_of_two_ranks(tmp_path):
    job = grpo(tmp_path, 2, sharding=dict(stage=3))
    cluster = ["cluster.nodes=2", f"cluster.leader=tcp://127.0.0.1:{free_port()}"]
    nodes = [start(tmp_path, job, *cluster, f"cluster.node={node}") for node in (0, 1)]
    assert [node.wait(300) for node in nodes] == [0, 0]
    assert_same(tmp_path / "out", run(tmp_path / "calm", **job | dict(ranks_per_node=2)))


# The job's own gend is frozen as it gets its lease, until the attachment has drawn all of the step.
@pytest.mark.parametrize("rank", [0, 8])
def test_an_attachment_draws_what_the_job_would_have(tmp_path, monkeypatch, rank):
    job = grpo(tmp_path, 3, sharding=dict(offload_parameters=rank > 0))
    job["model"] |= dict(lora=dict(rank=rank))
    calm = run(tmp_path / "calm", **job)
    (tmp_path / "faults").mkdir()
    for turn in (3, 5):
        (tmp_path / "faults" / f"turn-{turn}.grant").write_text(str(signal.SIGSTOP.value))
    monkeypatch.setenv("BATON_FAULTS", str(tmp_path / "faults"))
    place, output_dir = f"tcp://127.0.0.1:{free_port()}", tmp_path / "out"
    leader = start(tmp_path, job, f"cluster.listen={place}")
    until((output_dir / "status.json").exists)
    command = [BUILD / "gend" / "gend", "--attach", place, "--key", output_dir / "job.key"]
    attachment = subprocess.Popen(command)

    def status():
        command = [BUILD / "tools" / "inspect", output_dir, "--json"]
        return json.loads(subprocess.check_output(command))

    for step in (1, 2):
        until(lambda step=step: dict(step=step, phase="release").items() <= status().items())
        os.kill(
            next(p["pid"] for p in status()["processes"] if p["name"] == "gend.0"), signal.SIGCONT
        )
    assert [leader.wait(300), attachment.wait(60)] == [0, 0]
    samples = read_lines(output_dir / "samples.jsonl")
    assert {sample["worker"] for sample in samples if sample["step"] > 1} == {"gend.1"}
    assert_same(output_dir, calm)
