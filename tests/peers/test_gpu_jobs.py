"""Whole jobs on a GPU: they learn from real text, repeat themselves, and pass the sanitizer.

They can share the GPU, so `pytest -n 8` speeds them up. `-rP` shows the figures.
"""

import json
import subprocess

import pytest
import torch
from baton import BUILD, SOURCE, read_lines, run
from benchmark.shapes import random_model
from gpu import needs_gpu, random_opt, shared_data, write_prompts
from models import ARCHITECTURES
from safetensors.torch import load_file

pytestmark = needs_gpu

ON_GPU = dict(device="cuda", ranks_per_node=1, memory_gb=8, checkpoint=dict(every=0))


@pytest.mark.parametrize("ranks", [1, 2])
def test_rlhf_on_real_dialogues_raises_the_held_out_reward(tmp_path, ranks):
    rows = shared_data("hh-rlhf") / "harmless-base-test.jsonl.gz"
    output_dir = run(
        tmp_path / "out",
        **ON_GPU | dict(ranks_per_node=ranks, memory_gb=14),
        sharding=dict(stage=3),
        data=dict(train=rows, eval_fraction=0.08, too_long="drop", max_tokens=256),
        training=dict(batch_size=32),
        pipeline=[
            dict(
                name="sft",
                task="sft",
                model=random_opt(tmp_path, "opt-125m"),
                training=dict(steps=30, learning_rate=4e-4, warmup_steps=4, batch_size=48),
            ),
            dict(
                name="rm", task="reward", model="@sft", training=dict(steps=16, learning_rate=1e-4)
            ),
            dict(
                name="ppo",
                task="ppo",
                model="@sft",
                rewards=[dict(model="@rm")],
                data=dict(max_prompt_tokens=128),
                generation=dict(max_new_tokens=24),
                algorithm=dict(kl_coef=0.001),
                eval=dict(generation=dict(samples_per_prompt=4)),
                training=dict(steps=6, learning_rate=5e-5, batch_size=128),
            ),
        ],
    )
    sft, rm, ppo = (read_lines(output_dir / job / "eval.jsonl") for job in ("sft", "rm", "ppo"))
    print(sft, rm, ppo, sep="\n")
    assert sft[-1]["loss"] < 0.8 * sft[0]["loss"]
    standard_error = ppo[0]["reward_std"] / ppo[0]["rows"] ** 0.5
    assert ppo[-1]["reward"] > ppo[0]["reward"] + 3 * standard_error
    assert all(line["logprob_gap"] == 0 for line in read_lines(output_dir / "ppo/metrics.jsonl"))


def test_grpo_runs_on_gsm8k_with_the_real_tokenizer(tmp_path):
    model = random_model(tmp_path, "qwen2.5-0.5b") | dict(tokenizer=shared_data("tok-qwen2"))
    output_dir = run(
        tmp_path / "out",
        **ON_GPU | dict(memory_gb=20),
        task="grpo",
        model=model,
        data=dict(
            train=shared_data("gsm8k") / "test.jsonl", columns={"prompt": "question"}, chat=True
        ),
        rewards=[dict(builtin="number"), dict(builtin="regex", pattern="[a-m]$")],
        generation=dict(max_new_tokens=128),
        training=dict(steps=3, batch_size=16),
    )
    metrics = read_lines(output_dir / "metrics.jsonl")
    assert [line["logprob_gap"] for line in metrics] == [0, 0, 0]
    assert all(line["grad_norm"] > 0 for line in metrics)
    assert "<|im_start|>assistant" in read_lines(output_dir / "samples.jsonl")[0]["prompt"]


def tiny_ppo(folder, architecture, lengths, **shape):
    """A job on a stored tiny model's shape, given the positions for these prompts."""
    source = SOURCE / "tests/fixtures/models" / architecture
    positions = "n_positions" if architecture == "gpt2" else "max_position_embeddings"
    config = json.loads((source / "config.json").read_text())
    config |= {positions: max(lengths) + 200} | shape
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(config))
    model = dict(path=folder / "model", tokenizer=source, init="random")
    rows = write_prompts(folder / "rows.jsonl", lengths, vocabulary=256)
    return ON_GPU | dict(
        memory_gb=5,
        task="ppo",
        model=model,
        rewards=[dict(model=model)],
        data=dict(train=rows, max_prompt_tokens=max(lengths), shuffle=False),
        generation=dict(max_new_tokens=20, samples_per_prompt=2),
        training=dict(batch_size=len(lengths), steps=2, learning_rate=1e-3),
        log=dict(samples="all"),
    )


def first_samples(output_dir):
    samples = read_lines(output_dir / "samples.jsonl")
    return [(s["completion_ids"], s["logprobs"]) for s in samples if s["step"] == 1]


def test_a_job_repeats_itself_and_a_prompt_does_not_depend_on_its_batch(tmp_path):
    job = tiny_ppo(tmp_path, "qwen3", [4200, *range(1, 255, 2)])
    first, second = run(tmp_path / "first", **job), run(tmp_path / "second", **job)
    job["training"] |= dict(batch_size=1, steps=1)
    alone = run(tmp_path / "alone", **job)
    portable = run(tmp_path / "portable", **job, portable_kernels=True)
    assert [line["logprob_gap"] for line in read_lines(first / "metrics.jsonl")] == [0, 0]
    weights = "final/model.safetensors"
    assert (first / weights).read_bytes() == (second / weights).read_bytes()
    assert first_samples(alone) == first_samples(portable) == first_samples(first)[:2]


@pytest.mark.parametrize("rank", [0, 8])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sampler_and_trainer_agree_across_partitions_of_the_keys(tmp_path, architecture, rank):
    wide_heads = dict(head_dim=128) if architecture == "qwen3" else {}
    job = tiny_ppo(tmp_path, architecture, [500, 1015, 1536, 32760], **wide_heads)
    job["model"] = job["model"] | dict(lora=dict(rank=rank))
    job["generation"] |= dict(samples_per_prompt=3, ignore_eos=True)
    metrics = read_lines(run(tmp_path / "out", **job) / "metrics.jsonl")
    assert [line["logprob_gap"] for line in metrics] == [0, 0]
    assert all(line["grad_norm"] > 0 for line in metrics)


# Sizes that two ranks can divide, and that NF4 takes. A model ignores the keys that it lacks.
WIDE = dict(
    hidden_size=64,
    intermediate_size=128,
    num_attention_heads=4,
    head_dim=16,
    moe_intermediate_size=64,
    shared_expert_intermediate_size=64,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)
LORA, QLORA = dict(lora=dict(rank=8)), dict(lora=dict(rank=8), quantize="nf4")


@pytest.mark.parametrize(
    "architecture, stage, options",
    [
        ("qwen2", 0, {}),
        ("llama", 3, LORA),
        ("qwen3", 3, QLORA),
        ("qwen3_moe", 3, {}),
        ("qwen3_5_moe_text", 3, QLORA),
    ],
)
def test_tensor_parallelism_changes_no_bit(tmp_path, architecture, stage, options):
    job = tiny_ppo(tmp_path, architecture, [5, 130, 64, 600], **WIDE)
    job |= dict(model=job["model"] | options, ranks_per_node=2, sharding=dict(stage=stage))
    whole = run(tmp_path / "whole", **job)
    job["generation"] |= dict(tensor_parallel=2)
    divided = run(tmp_path / "divided", **job)
    assert [line["logprob_gap"] for line in read_lines(divided / "metrics.jsonl")] == [0, 0]
    assert first_samples(divided) == first_samples(whole)
    weights = "final/model.safetensors"
    assert (divided / weights).read_bytes() == (whole / weights).read_bytes()


@pytest.mark.parametrize("prompts", [2, 6, 12, 100])  # each decodes with another kernel
def test_sampler_and_trainer_agree_on_a_base_in_nf4(tmp_path, prompts):
    job = tiny_ppo(tmp_path, "qwen3", range(300, 300 + prompts), **WIDE)
    job["model"] = job["model"] | QLORA
    metrics = read_lines(run(tmp_path / "out", **job) / "metrics.jsonl")
    assert [line["logprob_gap"] for line in metrics] == [0, 0]
    assert all(line["grad_norm"] > 0 for line in metrics)


@pytest.mark.parametrize("ranks", [1, 2])
def test_killing_each_kind_of_worker_changes_nothing(tmp_path, monkeypatch, ranks):
    job = tiny_ppo(tmp_path, "llama", [5, 130, 64, 200])
    job |= dict(ranks_per_node=ranks, sharding=dict(stage=3), checkpoint=dict(every=1))
    job["training"] |= dict(steps=3)
    calm = run(tmp_path / "calm", **job)
    (tmp_path / "faults").mkdir()
    for point in ("turn-1.grant", "turn-3.grant", "turn-8.open"):  # a gend, a traind, a shardd
        (tmp_path / "faults" / point).write_text("9")
    monkeypatch.setenv("BATON_FAULTS", str(tmp_path / "faults"))
    troubled = run(tmp_path / "troubled", **job)
    deaths = [e["process"] for e in read_lines(troubled / "events.jsonl") if e["event"] == "death"]
    assert {name.split(".")[0] for name in deaths} == {"gend", "traind", "shardd"}
    weights = "final/model.safetensors"
    assert (troubled / weights).read_bytes() == (calm / weights).read_bytes()


@pytest.mark.parametrize(
    "ranks, sharding",
    [
        (1, dict(offload_optimizer=True, offload_parameters=True)),
        (2, dict(stage=0)),
        (2, dict(stage=2, offload_optimizer=True)),
        (3, dict(stage=3, offload_parameters=True)),
    ],
)
def test_every_placement_samples_the_same_and_has_the_same_gradient(tmp_path, ranks, sharding):
    job = tiny_ppo(tmp_path, "opt-350m", [5, 130, 64, 200, 77])
    job["training"] |= dict(steps=1, learning_rate=1e12, eps=1e6, max_grad_norm=0)  # descent
    plain = run(tmp_path / "plain", **job)
    job["training"] |= dict(recompute=True, micro_batch_tokens=256)
    placed = run(tmp_path / "placed", **job | dict(ranks_per_node=ranks, sharding=sharding))
    assert first_samples(placed) == first_samples(plain)
    ours, right = (
        torch.cat([t.float().flatten() for t in load_file(d / "final/model.safetensors").values()])
        for d in (placed, plain)
    )
    assert (ours - right).norm() <= 2**-6 * right.norm()  # a few roundings to bf16


@pytest.mark.parametrize(
    "architecture, options",
    [
        ("bloom", LORA),
        ("qwen3", {}),
        ("llama", QLORA),
        ("opt-350m", {}),
        ("gemma3_text", {}),
        ("olmo3", LORA),
        ("qwen3_moe", LORA),
        ("qwen3_5_moe_text", {}),
    ],
)
def test_the_sanitizer_finds_nothing(tmp_path, architecture, options):
    shape = WIDE if "quantize" in options else {}
    job = tiny_ppo(tmp_path, architecture, [1, 63, 64, 65, 600, 7, 129], **shape)
    job["model"] = job["model"] | options
    job["training"] |= dict(batch_size=4)
    (tmp_path / "run.json").write_text(json.dumps(job | dict(output_dir="out"), default=str))
    command = [BUILD / "coordinator" / "coordinator", "--config", tmp_path / "run.json"]
    sanitizer = ["compute-sanitizer", "--target-processes=all", "--error-exitcode=99"]
    result = subprocess.run(sanitizer + command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout[:3000] + result.stderr
    assert "ERROR SUMMARY: 0 errors" in result.stdout
