"""On a GPU, Baton's bf16 is about as near to fp32 as PyTorch's, and sampler equals trainer.

Every architecture of tests/oracle/models.py is covered. The tests share nothing, so `pytest -n 12`
speeds them up, and `-rP` shows the figures. Each architecture runs two of the four RL variants;
BATON_ALL_VARIANTS=1 runs them all.
"""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from baton import read_lines, run
from gpu import needs_gpu
from models import ARCHITECTURES, END_ID, make_tokenizer, write_model
from transformers import AutoModelForCausalLM

pytestmark = needs_gpu

DEVICE = "cuda"
STEP_SIZE = 1024  # so large that rounding the saved weights only rounds the gradient

COMMON = dict(vocab_size=4099, num_hidden_layers=3)
WIDE = dict(hidden_size=256, max_position_embeddings=1024)
ROTARY = dict(WIDE, intermediate_size=688)
WINDOWED = dict(ROTARY, sliding_window=100)
LONGROPE = dict(
    rope_type="longrope",
    partial_rotary_factor=0.75,
    short_factor=[1 + pair / 48 for pair in range(48)],
    long_factor=[2.0 + pair for pair in range(48)],
)
EXPERTS = dict(num_experts=16, num_experts_per_tok=4, moe_intermediate_size=128)
QWEN3_5 = dict(
    ROTARY,
    head_dim=256,
    rope_parameters=dict(rope_type="default", partial_rotary_factor=0.25),
    linear_key_head_dim=128,
    linear_value_head_dim=128,
)
# What replaces the sizes of the stored models, where that is not ROTARY. Heads are as wide as
# those of published models.
SIZES = {
    "opt": dict(WIDE, ffn_dim=1024, hidden_size=320),  # heads of 80
    "opt-350m": dict(WIDE, ffn_dim=1024, word_embed_proj_dim=128),
    "bloom": dict(hidden_size=576, n_head=6),  # heads of 96
    "gpt2": dict(n_embd=256, n_head=4, n_positions=1024),
    "mistral": WINDOWED,
    "qwen2": dict(ROTARY, hidden_size=448, num_attention_heads=7, num_key_value_heads=1),
    "qwen3": dict(ROTARY, head_dim=128),
    "gemma3_text": dict(WINDOWED, head_dim=256, query_pre_attn_scalar=168),
    "smollm3": WINDOWED,
    "olmo3": dict(WINDOWED, head_dim=128),
    "phi3": dict(WINDOWED, original_max_position_embeddings=768, rope_parameters=LONGROPE),
    "ministral3": dict(ROTARY, head_dim=128),
    "qwen3_moe": dict(ROTARY, **EXPERTS, head_dim=128),
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": dict(QWEN3_5, **EXPERTS, shared_expert_intermediate_size=128),
}
VARIANTS = [("bf16", 0), ("fp16", 16), ("bf16", 16), ("fp16", 0)]  # dtype, LoRA rank
RL_JOBS = [
    (architecture, *variant)
    for row, architecture in enumerate(ARCHITECTURES)
    for column, variant in enumerate(VARIANTS)
    if "BATON_ALL_VARIANTS" in os.environ or column // 2 == row % 2
]


def make_texts():
    choose = random.Random(0)
    return ["".join(choose.choices("abcdefghijklmnop 0123", k=n)) for n in (600, 9, 70, 200, 333)]


@pytest.fixture
def model(tmp_path, architecture):
    sizes = COMMON | SIZES.get(architecture, ROTARY)
    write_model(tmp_path / "model", architecture, seed=0, ends_often=False, **sizes)
    return tmp_path / "model"


@pytest.fixture
def start(tmp_path):
    """Starts a job on the texts, beside any others, and gives the future of its output_dir."""
    rows = tmp_path / "rows.jsonl"
    rows.write_text("\n".join(json.dumps(dict(text=text)) for text in make_texts()))
    shared = dict(device=DEVICE, ranks_per_node=1, memory_gb=4, checkpoint=dict(every=0))

    def start(name, data=None, **config):
        data = dict(train=rows, shuffle=False) | (data or {})
        return pool.submit(run, tmp_path / name, data=data, **shared, **config)

    with ThreadPoolExecutor() as pool:
        yield start


def flatten(tensors):
    return torch.cat([tensor.detach().float().flatten().cpu() for tensor in tensors])


def pytorch_results(folder, architecture, dtype):
    """Returns the texts' log-probs, and the gradient of sft on them."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE)
    rows = []
    for text in make_texts():
        ids = torch.tensor(make_tokenizer(architecture).encode(text).ids + [END_ID], device=DEVICE)
        logprobs = model(ids[None]).logits[0, :-1].float().log_softmax(-1)
        rows.append(logprobs.gather(1, ids[1:, None])[:, 0])
    (-torch.cat(rows).mean()).backward()
    return flatten(row[:-1] for row in rows), flatten(tensor.grad for tensor in model.parameters())


def weights_in(folder):
    return flatten(AutoModelForCausalLM.from_pretrained(folder).parameters())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_bf16_is_within_twice_pytorchs_distance_from_fp32(start, model, architecture):
    descent = dict(learning_rate=1e6 * STEP_SIZE, eps=1e6, max_grad_norm=0, steps=1, batch_size=5)
    score = start("score", task="score", model=model, dtype="bf16")
    sft = start("sft", task="sft", model=model, dtype="bf16", training=descent)
    exact = pytorch_results(model, architecture, torch.float32)
    peer = pytorch_results(model, architecture, torch.bfloat16)

    samples = read_lines(score.result() / "samples.jsonl")
    logprobs = torch.tensor([value for sample in samples for value in sample["logprobs"]])
    gradient = (weights_in(model) - weights_in(sft.result() / "final")) / STEP_SIZE

    ratios = []
    for kind, right, *results in zip(
        ["log-probs", "gradient"], exact, [logprobs, gradient], peer, strict=True
    ):
        ours, theirs = (float((result - right).norm() / right.norm()) for result in results)
        print(f"{architecture:12} {kind:9} Baton {ours:.2e}  PyTorch {theirs:.2e}")
        ratios.append(ours / theirs)
    assert all(ratio <= 2 for ratio in ratios), ratios


def first_samples(job):
    samples = read_lines(job.result() / "samples.jsonl")[:3]
    return [(sample["completion_ids"], sample["logprobs"]) for sample in samples]


@pytest.mark.parametrize("architecture, dtype, rank", RL_JOBS)
def test_sampler_and_trainer_agree_exactly(start, model, architecture, dtype, rank):
    scale = dict(loss_scale=dict(initial=16)) if dtype == "fp16" else {}
    job = dict(
        task="reinforce++",
        dtype=dtype,
        model=dict(path=model, lora=dict(rank=rank)),
        data=dict(columns=dict(prompt="text"), max_prompt_tokens=640),
        rewards=[dict(builtin="regex", pattern="[a-z]")],
        algorithm=dict(entropy_coef=0.01),  # a gradient, even if the rewards are all equal
        generation=dict(max_new_tokens=70, samples_per_prompt=3),
        log=dict(samples="all"),
    )
    training = dict(scale, steps=2, learning_rate=1e-4)
    jobs = [start("batch", **job, training=dict(training, batch_size=5))]
    if not rank:
        alone = dict(training=dict(training, batch_size=1), portable_kernels=True)
        jobs.append(start("alone", **job, **alone))

    for each in jobs:
        metrics = read_lines(each.result() / "metrics.jsonl")
        assert [line["logprob_gap"] for line in metrics] == [0, 0]
        assert all(line["grad_norm"] > 0 for line in metrics)
        assert first_samples(each) == first_samples(jobs[0])
