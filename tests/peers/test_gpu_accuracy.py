"""On a GPU, Baton's bf16 is about as near to fp32 as PyTorch's, and sampler equals trainer.

All jobs start at once, and `pytest -s` shows the figures. Each architecture runs two of the four
RL variants; BATON_ALL_VARIANTS=1 runs them all.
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
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

pytestmark = needs_gpu

DEVICE = "cuda"
JOBS_AT_ONCE = 10  # of 4 GiB and three contexts each
STEP_SIZE = 1024  # so large that rounding the saved weights only rounds the gradient

COMMON = dict(vocab_size=4099, num_hidden_layers=3)
WIDE = dict(hidden_size=256, max_position_embeddings=1024)
ROTARY = dict(WIDE, intermediate_size=688)
SIZES = {
    "opt": dict(WIDE, ffn_dim=1024, hidden_size=320),  # heads of 80
    "opt-350m": dict(WIDE, ffn_dim=1024, word_embed_proj_dim=128),
    "bloom": dict(hidden_size=576, n_head=6),  # heads of 96
    "gpt2": dict(n_embd=256, n_head=4, n_positions=1024),
    "llama": ROTARY,
    "mistral": dict(ROTARY, sliding_window=100),
    "qwen2": dict(ROTARY, hidden_size=448, num_attention_heads=7, num_key_value_heads=1),
    "qwen3": dict(ROTARY, head_dim=128),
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
    return ["".join(choose.choices("abcdefghijklmnop 0123", k=n)) for n in (9, 70, 200, 333, 600)]


def start_jobs(pool, folder, architecture):
    model, rows = folder / architecture, folder / "rows.jsonl"
    write_model(model, architecture, seed=0, ends_often=False, **COMMON, **SIZES[architecture])

    def start(name, **config):
        shared = dict(device=DEVICE, ranks_per_node=1, memory_gb=4, model=model, dtype="bf16")
        return pool.submit(run, folder / f"{architecture}-{name}", **(shared | config))

    descent = dict(learning_rate=1e6 * STEP_SIZE, eps=1e6, max_grad_norm=0)
    jobs = {
        "score": start("score", task="score", data=dict(train=rows)),
        "sft": start(
            "sft",
            task="sft",
            data=dict(train=rows),
            training=dict(descent, steps=1, batch_size=5),
            checkpoint=dict(every=0),
        ),
    }
    for dtype, rank in (job[1:] for job in RL_JOBS if job[0] == architecture):
        scale = dict(loss_scale=dict(initial=16)) if dtype == "fp16" else {}
        jobs[dtype, rank] = start(
            f"{dtype}-{rank}",
            task="reinforce++",
            dtype=dtype,
            model=dict(path=model, lora=dict(rank=rank)),
            data=dict(train=rows, columns=dict(prompt="text"), max_prompt_tokens=640),
            rewards=[dict(builtin="regex", pattern="[a-z]")],
            algorithm=dict(entropy_coef=0.01),  # a gradient, even if the rewards are all equal
            generation=dict(max_new_tokens=40, samples_per_prompt=3),
            training=dict(scale, steps=2, batch_size=5, learning_rate=1e-4),
            checkpoint=dict(every=0),
        )
    return jobs


def pytorch_results(folder, architecture, dtype):
    """Returns the texts' log-probs, and the gradient of sft on them by tensor."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(folder / architecture, dtype=dtype).to(device)
    rows = []
    for text in make_texts():
        ids = torch.tensor(make_tokenizer(architecture).encode(text).ids + [END_ID], device=device)
        logprobs = model(ids[None]).logits[0, :-1].float().log_softmax(-1)
        rows.append(logprobs.gather(1, ids[1:, None])[:, 0])
    (-torch.cat(rows).mean()).backward()
    gradient = {name: tensor.grad.float().cpu() for name, tensor in model.named_parameters()}
    return torch.cat([row[:-1] for row in rows]).detach().cpu(), gradient


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    (folder / "rows.jsonl").write_text("\n".join(json.dumps(dict(text=t)) for t in make_texts()))
    return folder


@pytest.fixture(scope="module")
def jobs(folder):
    with ThreadPoolExecutor(JOBS_AT_ONCE) as pool:
        yield {architecture: start_jobs(pool, folder, architecture) for architecture in SIZES}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_bf16_is_within_twice_pytorchs_distance_from_fp32(folder, jobs, architecture):
    exact_logprobs, exact = pytorch_results(folder, architecture, torch.float32)
    peer_logprobs, peer = pytorch_results(folder, architecture, torch.bfloat16)

    samples = read_lines(jobs[architecture]["score"].result() / "samples.jsonl")
    logprobs = torch.tensor([value for sample in samples for value in sample["logprobs"]])
    start = load_file(folder / architecture / "model.safetensors")
    end = load_file(jobs[architecture]["sft"].result() / "final" / "model.safetensors")
    gradient = {name: (start[name].float() - end[name].float()) / STEP_SIZE for name in exact}

    def flat(tensors):
        return torch.cat([tensors[name].flatten() for name in exact])

    ratios = []
    for kind, right, ours, theirs in [
        ("log-probs", exact_logprobs, logprobs, peer_logprobs),
        ("gradient", flat(exact), flat(gradient), flat(peer)),
    ]:
        errors = [float((each - right).norm() / right.norm()) for each in (ours, theirs)]
        print(f"\n{architecture:9} {kind:9} Baton {errors[0]:.2e}  PyTorch {errors[1]:.2e}", end="")
        ratios.append(errors[0] / errors[1])
    assert all(ratio <= 2 for ratio in ratios), ratios


@pytest.mark.parametrize("architecture, dtype, rank", RL_JOBS)
def test_sampler_and_trainer_agree_exactly(jobs, architecture, dtype, rank):
    metrics = read_lines(jobs[architecture][dtype, rank].result() / "metrics.jsonl")
    gaps = [line["logprob_gap"] for line in metrics]
    print(f"\n{architecture:9} {dtype} LoRA rank {rank:2} logprob_gap {gaps}", end="")
    print(" reward", [round(line["reward"], 2) for line in metrics], end="")
    assert gaps == [0, 0]
    assert all(line["grad_norm"] > 0 for line in metrics)
