"""Models of real sizes run on one 80 GB GPU, and the driver counts no more memory than was planned.

These need the GPU to themselves, and 128 GiB of host memory. `pytest -s` shows the figures.
"""

import json
import re
import signal
import subprocess
import sys

import pytest
from baton import BUILD, SOURCE, read_lines
from benchmark.engine import run_coordinator
from benchmark.shapes import random_model
from gpu import needs_gpu, random_opt, shared_data, write_prompts

pytestmark = needs_gpu

USED_MIB = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]


def run_within_plan(folder, stop_after=None, **config):
    """Runs the job, and returns its output folder and its peak in MiB.

    A job that is stopped after a step exports nothing, which spares the disk.
    """
    config = dict(device="cuda", ranks_per_node=1, output_dir=folder / "out") | config
    (folder / "run.json").write_text(json.dumps(config, default=str))
    command = [BUILD / "coordinator" / "coordinator", "--config", folder / "run.json"]
    plan = subprocess.run([*command, "--plan"], capture_output=True, text=True)
    assert plan.returncode == 0, plan.stderr
    totals = re.findall(r"device total +(\d+) MiB", plan.stdout)
    planned = config["ranks_per_node"] * max(map(int, totals))

    idle = int(subprocess.check_output(USED_MIB))
    with subprocess.Popen([*USED_MIB, "--loop-ms=100"], stdout=subprocess.PIPE) as watcher:
        try:
            status, terminal = run_coordinator(command, stop_after)
        finally:
            watcher.terminate()
        peak = max(map(int, watcher.stdout.read().split())) - idle
    print(f"\n{plan.stdout.splitlines()[0]}: planned {planned} MiB, peak {peak} MiB")
    assert status == (128 + signal.SIGTERM if stop_after else 0), terminal
    assert 0.9 * planned <= peak <= planned
    return folder / "out", peak


def assert_trained_exactly(output_dir, steps):
    metrics = read_lines(output_dir / "metrics.jsonl")[:steps]
    print("seconds a step:", [round(line["seconds"]["total"], 2) for line in metrics])
    assert [line["logprob_gap"] for line in metrics] == [0] * steps
    assert all(line["grad_norm"] > 0 for line in metrics)


def test_opt_6_7b_generates_at_stage_3_what_it_does_at_stage_0(tmp_path):
    prompts = ["Human: List five action models\n\nAssistant: ", "Human: hello\n\nAssistant: "]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"prompt": p}) + "\n" for p in prompts))
    job = dict(
        task="generate",
        model=random_opt(tmp_path, "opt-6.7b"),
        data=dict(train=tmp_path / "rows.jsonl"),
        generation=dict(max_new_tokens=500, ignore_eos=True),
    )
    deepspeed = SOURCE / "examples/deepspeed-generate/ds_config.json"
    variants = [
        dict(dtype="fp16", sharding=dict(stage=0)),
        dict(deepspeed=deepspeed),
        dict(deepspeed=deepspeed, ranks_per_node=2),
    ]
    results = []
    for number, variant in enumerate(variants):
        (tmp_path / str(number)).mkdir()
        output_dir, _ = run_within_plan(tmp_path / str(number), **job, **variant)
        samples = read_lines(output_dir / "samples.jsonl")
        results.append([(sample["completion_ids"], sample["logprobs"]) for sample in samples])
    assert [len(ids) for ids, _ in results[0]] == [500, 500]
    assert results[0] == results[1] == results[2]


HOLDER = "import torch; held = torch.empty(20 << 30, dtype=torch.uint8, device=0); print(); input()"


def test_a_job_plans_for_what_another_process_leaves(tmp_path):
    command = [sys.executable, "-u", "-c", HOLDER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        output_dir, peak = run_within_plan(
            tmp_path,
            task="generate",
            model=random_model(tmp_path, "opt-1.3b"),
            data=dict(
                train=write_prompts(tmp_path / "rows.jsonl", [1000] * 512), max_prompt_tokens=1000
            ),
            generation=dict(max_new_tokens=8),
        )
        holder.communicate(b"\n")
    assert 50 << 10 < peak < 60 << 10  # its cache would fill the whole GPU
    assert len(read_lines(output_dir / "samples.jsonl")) == 512


def test_bloom_7b1_is_actor_and_critic_on_sequences_of_2048(tmp_path):
    bloom, lora = random_model(tmp_path, "bloom-7b1"), dict(rank=128)
    lengths = [9, 700, 64, 1300, *[1984] * 4, 1, 1983, 33]
    output_dir, _ = run_within_plan(
        tmp_path,
        task="ppo",
        model=bloom | dict(lora=lora),
        critic=dict(lora=lora),
        rewards=[dict(model=bloom)],
        data=dict(
            train=write_prompts(tmp_path / "rows.jsonl", lengths),
            max_prompt_tokens=1984,
            shuffle=False,
        ),
        generation=dict(max_new_tokens=64),
        training=dict(batch_size=4),
        sharding=dict(stage=3),
        checkpoint=dict(every=0),
    )
    assert_trained_exactly(output_dir, steps=3)


def test_opt_350m_and_opt_125m_go_through_rlhf_with_lora(tmp_path):
    lora = dict(rank=128)
    rows = shared_data("hh-rlhf") / "harmless-base-test.jsonl.gz"
    output_dir, _ = run_within_plan(
        tmp_path,
        data=dict(train=rows, too_long="drop", limit=256),
        training=dict(steps=4, batch_size=16),
        checkpoint=dict(every=0),
        pipeline=[
            dict(name="sft", task="sft", model=random_opt(tmp_path, "opt-350m") | dict(lora=lora)),
            dict(
                name="rm", task="reward", model=random_opt(tmp_path, "opt-125m") | dict(lora=lora)
            ),
            dict(
                name="ppo",
                task="ppo",
                model=dict(path="@sft", lora=lora),
                critic=dict(lora=lora),
                rewards=[dict(model="@rm")],
                generation=dict(max_new_tokens=256),
            ),
        ],
    )
    assert_trained_exactly(output_dir / "ppo", steps=4)


@pytest.mark.parametrize("lora, budget", [(dict(rank=16), dict(memory_gb=24)), (dict(rank=0), {})])
def test_qwen_7b_trains_by_rl(tmp_path, lora, budget):
    output_dir, peak = run_within_plan(
        tmp_path,
        task="grpo",
        model=random_model(tmp_path, "qwen2.5-7b") | dict(lora=lora),
        rewards=[dict(builtin="regex", pattern="[0-4]$")],
        data=dict(train=write_prompts(tmp_path / "rows.jsonl", [256] * 8)),
        generation=dict(max_new_tokens=128),
        training=dict(batch_size=4),
        checkpoint=dict(every=0),
        **budget,
    )
    assert peak <= budget.get("memory_gb", 80) * 1024
    assert_trained_exactly(output_dir, steps=2)


@pytest.mark.parametrize(
    "shape, options, budget",
    [
        ("qwen3-32b", dict(lora=dict(rank=16), quantize="nf4"), dict(memory_gb=40)),
        ("qwen3-8b", dict(lora=dict(rank=16), quantize="nf4"), dict(memory_gb=12)),
        ("qwen3.5-4b", {}, dict(memory_gb=78)),
        ("qwen3-30b-a3b", dict(lora=dict(rank=8)), dict(memory_gb=78)),
    ],
)
def test_current_models_train_by_rl(tmp_path, shape, options, budget):
    output_dir, peak = run_within_plan(
        tmp_path,
        stop_after=1,
        task="grpo",
        model=random_model(tmp_path, shape) | options,
        rewards=[dict(builtin="regex", pattern="[0-4]$")],
        data=dict(train=write_prompts(tmp_path / "rows.jsonl", [256] * 8)),
        generation=dict(max_new_tokens=64),
        training=dict(batch_size=2),
        checkpoint=dict(every=0),
        **budget,
    )
    assert peak <= budget["memory_gb"] * 1024
    assert_trained_exactly(output_dir, steps=1)
