"""A workload's generation in vLLM. It returns log-probs, as RL needs, and has no adapter."""

import json
import tempfile
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

from vllm import LLM, SamplingParams  # type: ignore[import-not-found]

from benchmark.shapes import SHAPES
from benchmark.workloads import Seconds, Workload

CLASSES = {"opt": "OPTForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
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


@cache
def start_engine(policy: str) -> LLM:
    shape = SHAPES[policy]
    config = shape | {"architectures": [CLASSES[shape["model_type"]]]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return LLM(
            folder,
            load_format="dummy",
            dtype="bfloat16",
            skip_tokenizer_init=True,
            enable_prefix_caching=True,
            attention_backend="FLASH_ATTN",  # named, so that nothing slower stands in
        )


def time_steps(workload: Workload, steps: int) -> list[Seconds]:
    """A short pass takes the place of the first step, which is not counted."""
    engine = start_engine(workload.policy)
    passes = [replace(workload, new_tokens=WARM_UP_TOKENS), *[workload] * max(steps - 1, 1)]
    return [{"generate": generation_seconds(engine, one, step)} for step, one in enumerate(passes)]
