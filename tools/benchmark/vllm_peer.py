"""A workload's generation in vLLM. It returns log-probs, as RL needs, and has no adapter."""

import json
import os
import tempfile
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

from vllm import LLM, SamplingParams  # type: ignore[import-not-found]

from benchmark.shapes import SHAPES, Config
from benchmark.workloads import Seconds, Workload

CLASSES = {
    "opt": "OPTForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
WARM_UP_TOKENS = 32


def generation_seconds(engine: LLM, workload: Workload, step: int) -> float:
    """Each step has new prompts, so the prefix cache helps only within a group."""
    prompts = [{"prompt_token_ids": ids} for ids in workload.prompt_ids(step)]
    sampling = SamplingParams(
        n=workload.group,
        max_tokens=workload.new_tokens,
        temperature=1.0,
        ignore_eos=True,
        detokenize=False,
        logprobs=0,
        flat_logprobs=True,
    )
    started = time.perf_counter()
    requests = engine.generate(prompts, sampling, use_tqdm=False)
    seconds = time.perf_counter() - started
    workload.check_lengths([len(each.token_ids) for done in requests for each in done.outputs])
    return seconds


def config_and_options(shape: Config) -> tuple[Config, Config]:
    """Qwen3.5 goes in the multimodal wrapper that it is published in, with states like Baton's."""
    if shape["model_type"] != "qwen3_5_text":
        config = shape | {"architectures": [CLASSES[shape["model_type"]]]}
        return config, {"enable_prefix_caching": True}
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": shape["tie_word_embeddings"],
        "text_config": shape,
    }
    return config, {
        "language_model_only": True,
        "mamba_ssm_cache_dtype": "float32",
        "enable_prefix_caching": False,
    }


@cache
def start_engine(policy: str) -> LLM:
    config, options = config_and_options(SHAPES[policy])
    # With vLLM's dummy weights, every row would choose the same few experts.
    os.environ["VLLM_MOE_ROUTING_SIMULATION_STRATEGY"] = "uniform_random"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return LLM(
            folder,
            load_format="dummy",
            dtype="bfloat16",
            skip_tokenizer_init=True,
            attention_backend="FLASH_ATTN",  # named, so that nothing slower stands in
            **options,
        )


def time_steps(workload: Workload, steps: int) -> list[Seconds]:
    """A short pass takes the place of the first step, which is not counted."""
    engine = start_engine(workload.policy)
    passes = [replace(workload, new_tokens=WARM_UP_TOKENS), *[workload] * max(steps - 1, 1)]
    return [{"generate": generation_seconds(engine, one, step)} for step, one in enumerate(passes)]
