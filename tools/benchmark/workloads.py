"""What is timed: random weights and prompts, temperature 1, and one update a step."""

import random
import string
from dataclasses import dataclass

from benchmark.shapes import SHAPES


@dataclass(frozen=True)
class Workload:
    task: str  # generate, ppo, grpo or sft
    policy: str
    critic: str | None  # and reward model
    prompts: int
    group: int
    prompt_tokens: int  # for sft, those of a whole row
    new_tokens: int
    # What an H100's bandwidth and matrix units allow, in seconds; docs/performance.md derives it.
    floor: float | None
    device: str = "cuda"
    stop: str | None = None  # ends a sample early; only Baton runs such a workload
    lora_rank: int = 0  # of an adapter on every linear layer of the blocks

    def prompt_ids(self, step: int) -> list[list[int]]:
        draw = random.Random(step)
        ids = range(4, SHAPES[self.policy]["vocab_size"])
        return [draw.choices(ids, k=self.prompt_tokens) for _ in range(self.prompts)]

    def texts(self, step: int, ended: bool) -> list[str]:
        """Each letter is a token. A text that is `ended` leaves room for the end token."""
        draw = random.Random(step)
        letters = self.prompt_tokens - ended
        return ["".join(draw.choices(string.ascii_letters, k=letters)) for _ in range(self.prompts)]

    def check_lengths(self, lengths: list[int]) -> None:
        """Makes sure that a peer has drawn all of a step's tokens."""
        if lengths != [self.new_tokens] * (self.prompts * self.group):
            raise RuntimeError(f"a peer drew {len(lengths)} samples, of {set(lengths)} tokens")


WORKLOADS = {
    "decode-6.7b": Workload("generate", "opt-6.7b", None, 2, 1, 12, 500, 2.19),
    "decode-8b": Workload("generate", "qwen3-8b", None, 1, 8, 12, 500, 2.49),
    "ppo-350m": Workload("ppo", "opt-350m", "opt-125m", 8, 1, 256, 256, 0.11),
    "ppo-1.3b": Workload("ppo", "opt-1.3b", "opt-350m", 64, 1, 256, 256, 1.24),
    "grpo-1.5b": Workload("grpo", "qwen2.5-1.5b", None, 32, 8, 256, 768, 4.0),
    "far-1.5b": Workload("generate", "qwen2.5-1.5b", None, 1, 8, 30000, 1024, 1.55),
    "tail-1.5b": Workload("grpo", "qwen2.5-1.5b", None, 1, 8, 256, 8192, 11.6),
    "long-4b": Workload("grpo", "qwen3-4b", None, 8, 8, 256, 4096, 46),
    "lora-1.5b": Workload("grpo", "qwen2.5-1.5b", None, 32, 8, 256, 768, 3.2, lora_rank=16),
    "lora-8b": Workload("grpo", "qwen3-8b", None, 8, 8, 256, 1024, 9.5, lora_rank=16),
    "experts-30b": Workload("grpo", "qwen3-30b-a3b", None, 8, 8, 256, 1024, 22.0, lora_rank=8),
    "delta-4b": Workload("grpo", "qwen3.5-4b", None, 32, 8, 256, 768, 12.9),
    "delta-long-4b": Workload("grpo", "qwen3.5-4b", None, 8, 8, 256, 4096, 29.9),
    "sft-1.5b": Workload("sft", "qwen2.5-1.5b", None, 128, 1, 1024, 0, 1.58),
    "sft-long-1.5b": Workload("sft", "qwen2.5-1.5b", None, 8, 1, 16384, 0, 2.24),
    # About one token in 140 starts with "w23", so both have about the same number of tokens.
    "equal-1.5b": Workload("generate", "qwen2.5-1.5b", None, 512, 8, 64, 140, None),
    "unequal-1.5b": Workload("generate", "qwen2.5-1.5b", None, 512, 8, 64, 1024, None, stop="w23"),
    # One token in 1,380 starts with "w234", so the median sample has about 960 new tokens.
    "skewed-1.5b": Workload("grpo", "qwen2.5-1.5b", None, 32, 8, 256, 8192, None, stop="w234"),
    "ppo-cpu": Workload("ppo", "distilgpt2", "distilgpt2", 16, 1, 16, 16, None, "cpu"),
}

Seconds = dict[str, float]  # a step's parts, such as `generate`, and its `total`
