"""A GRPO workload in TRL, on a GPU with colocated vLLM and Liger's kernels."""

import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset  # type: ignore[import-untyped]
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import GRPOConfig, GRPOTrainer  # type: ignore[attr-defined]

from benchmark.shapes import END_ID, SHAPES, write_tokenizer
from benchmark.workloads import Seconds, Workload

MICRO_BATCH_TOKENS = 16384
MOST_WEIGHTS_WITHOUT_RECOMPUTING = 2e9
# Of the GPU's memory: what vLLM needs besides weights and cache, and the most that it may have.
VLLM_OVERHEAD, VLLM_LIMIT = 0.08, 0.5


class StepClock(TrainerCallback):
    """Notes when training begins, and when each step ends."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def note(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    def on_train_begin(self, *arguments: Any, **keywords: Any) -> None:
        self.note()

    def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
        self.note()


def save_model(workload: Workload, folder: Path) -> int:
    """Writes the policy, with random weights, and its tokenizer. Returns the number of weights."""
    shape = SHAPES[workload.policy]
    write_tokenizer(folder, shape["vocab_size"])
    config = AutoConfig.for_model(**shape, eos_token_id=END_ID)
    kind: Any = AutoModelForCausalLM
    with torch.device(workload.device):
        model = kind.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return int(model.num_parameters())


def vllm_share(workload: Workload, weights: int) -> float:
    """Enough for every sample at its full length, if that leaves room to train."""
    shape = SHAPES[workload.policy]
    head_size = shape.get("head_dim", shape["hidden_size"] // shape["num_attention_heads"])
    token_elements = 2 * shape["num_hidden_layers"] * shape["num_key_value_heads"] * head_size
    tokens = workload.prompts * workload.group * (workload.prompt_tokens + workload.new_tokens)
    share = 2 * (weights + tokens * token_elements) / torch.cuda.mem_get_info()[1]
    return min(float(share) + VLLM_OVERHEAD, VLLM_LIMIT)


def device_settings(workload: Workload, weights: int) -> dict[str, Any]:
    if workload.device == "cpu":
        return {"use_cpu": True, "generation_kwargs": {"min_new_tokens": workload.new_tokens}}
    return {
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_gpu_memory_utilization": vllm_share(workload, weights),
        "vllm_max_model_length": workload.prompt_tokens + workload.new_tokens + 1,
        "generation_kwargs": {"ignore_eos": True, "stop_token_ids": [], "detokenize": False},
        "use_liger_kernel": True,
    }


def settings(workload: Workload, steps: int, weights: int, output_dir: Path) -> GRPOConfig:
    samples = workload.prompts * workload.group
    most_rows = max(MICRO_BATCH_TOKENS // (workload.prompt_tokens + workload.new_tokens), 1)
    rows = max(count for count in range(1, most_rows + 1) if samples % count == 0)
    return GRPOConfig(
        output_dir=str(output_dir),
        max_steps=steps,
        beta=0.0,
        num_generations=workload.group,
        max_completion_length=workload.new_tokens,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=samples // rows,
        gradient_checkpointing=weights > MOST_WEIGHTS_WITHOUT_RECOMPUTING,
        model_init_kwargs={"dtype": torch.bfloat16, "attn_implementation": "sdpa"},
        bf16=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **device_settings(workload, weights),
    )


def time_steps(workload: Workload, steps: int) -> list[Seconds]:
    def ends_even(completion_ids: list[list[int]], **others: Any) -> list[float | None]:
        workload.check_lengths([len(ids) for ids in completion_ids])
        return [float(ids[-1] % 2 == 0) for ids in completion_ids]

    prompts = [text for step in range(steps) for text in workload.texts(step, ended=False)]
    adapter = None
    if workload.lora_rank:
        rank = workload.lora_rank
        adapter = LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
    clock = StepClock()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        weights = save_model(workload, folder)
        tokenizer = PreTrainedTokenizerFast.from_pretrained(
            folder, pad_token="<pad>", padding_side="left"
        )
        GRPOTrainer(
            model=name,
            args=settings(workload, steps, weights, folder / "output"),
            reward_funcs=ends_even,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            processing_class=tokenizer,
            peft_config=adapter,
            callbacks=[clock],
        ).train()
    return [{"total": end - start} for start, end in pairwise(clock.times)]
