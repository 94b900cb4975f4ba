"""What is timed: random weights and prompts, temperature 1, and one update a step."""

import random
from dataclasses import dataclass

from benchmark.shapes import SHAPES


@dataclass(frozen=True)
class Workload:
    task: str  # generate, ppo or grpo
    policy: str
    critic: str | None  # and reward model
    prompts: int
    group: int
    prompt_tokens: int
    new_tokens: int
    # What an H100's bandwidth and matrix units allow, in seconds; docs/performance.md derives it.
    floor: float | None
    device: str = "cuda"
    stop: str | None = None  # ends a sample early; only Baton runs such a workload

    def prompt_ids(self, step: int) -> list[list[int]]:
        draw = random.Random(step)
        ids = range(4, SHAPES[self.policy]["vocab_size"])
        return [draw.choices(ids, k=self.prompt_tokens) for _ in range(self.prompts)]


WORKLOADS = {
    "decode-6.7b": Workload("generate", "opt-6.7b", None, 2, 1, 12, 500, 2.19),
    "ppo-350m": Workload("ppo", "opt-350m", "opt-125m", 8, 1, 256, 256, 0.11),
    "ppo-1.3b": Workload("ppo", "opt-1.3b", "opt-350m", 64, 1, 256, 256, 1.24),
    "grpo-1.5b": Workload("grpo", "qwen2.5-1.5b", None, 32, 8, 256, 768, 4.0),
    # About one token in 140 starts with "w23", so both have about the same number of tokens.
    "equal-1.5b": Workload("generate", "qwen2.5-1.5b", None, 512, 8, 64, 140, None),
    "unequal-1.5b": Workload("generate", "qwen2.5-1.5b", None, 512, 8, 64, 1024, None, stop="w23"),
    "ppo-cpu": Workload("ppo", "distilgpt2", "distilgpt2", 16, 1, 16, 16, None, "cpu"),
}

Seconds = dict[str, float]  # a step's `generate` and `total`
