"""The same steps in PyTorch, on transformers' models."""

import time
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from benchmark.shapes import SHAPES
from benchmark.workloads import Seconds, Workload

MICRO_BATCH_TOKENS = 8192  # the largest power of two whose logits and activations fit


class Learner:
    """A model in bf16 on a GPU, trained by fused AdamW on fp32 master weights."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.weights = list(model.parameters())
        self.mixed = model.dtype != torch.float32
        self.masters = [w.detach().float() for w in self.weights] if self.mixed else self.weights
        self.optimizer = torch.optim.AdamW(self.masters, lr=1e-6, weight_decay=0, fused=True)

    def update(self) -> None:
        if self.mixed:
            for master, weight in zip(self.masters, self.weights, strict=True):
                master.grad, weight.grad = weight.grad.float(), None
        torch.nn.utils.clip_grad_norm_(self.masters, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.mixed:
            torch._foreach_copy_([weight.data for weight in self.weights], self.masters)


class Models:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.policy = self.build(AutoModelForCausalLM, workload.policy)
        if workload.task != "generate":
            self.learners = [Learner(self.policy)]
        if workload.critic:
            self.reference = self.build(AutoModelForCausalLM, workload.policy)
            self.reward = self.build(AutoModelForSequenceClassification, workload.critic)
            self.critic = self.build(AutoModelForSequenceClassification, workload.critic)
            self.learners.append(Learner(self.critic))

    def build(self, kind: Any, shape: str) -> Any:
        config = AutoConfig.for_model(**SHAPES[shape], num_labels=1)
        dtype = torch.bfloat16 if self.workload.device == "cuda" else torch.float32
        with torch.device(self.workload.device):
            return kind.from_config(config, dtype=dtype).eval()

    def generate(self, prompts: Tensor) -> Tensor:
        # cuDNN's attention plans anew for each length, which would make this look much slower.
        backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        with sdpa_kernel(backends):
            tokens: Tensor = self.policy.generate(
                prompts,
                do_sample=True,
                top_k=0,
                max_new_tokens=self.workload.new_tokens,
                eos_token_id=None,
                pad_token_id=None,
            )
        return tokens

    def logprobs(self, model: Any, tokens: Tensor) -> Tensor:
        new = self.workload.new_tokens
        logits = model(tokens[:, :-1], logits_to_keep=new, use_cache=False).logits
        losses = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), tokens[:, -new:].flatten(), reduction="none"
        )
        return -losses.view(-1, new).float()

    def values(self, model: Any, tokens: Tensor) -> Tensor:
        hidden = model.base_model(tokens, use_cache=False).last_hidden_state
        values: Tensor = model.score(hidden[:, -self.workload.new_tokens :])[..., 0].float()
        return values

    @torch.no_grad()
    def advantages(self, tokens: Tensor, parts: list[slice]) -> tuple[Tensor, Tensor]:
        """Returns the advantages, and the critic's targets."""
        if not self.workload.critic:
            rewards = (tokens[:, -1] % 2).float().view(-1, self.workload.group)
            centred = rewards - rewards.mean(1, keepdim=True)
            return (centred / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1), rewards
        old = torch.cat([self.logprobs(self.policy, tokens[part]) for part in parts])
        reference = torch.cat([self.logprobs(self.reference, tokens[part]) for part in parts])
        values = torch.cat([self.values(self.critic, tokens[part, :-1]) for part in parts])
        rewards = -0.01 * (old - reference)
        rewards[:, -1] += torch.cat([self.values(self.reward, tokens[p])[:, -1] for p in parts])
        returns = rewards.flip(1).cumsum(1).flip(1)
        advantages = returns - values
        return (advantages - advantages.mean()) / advantages.std(), returns

    def train(self, tokens: Tensor) -> None:
        rows = MICRO_BATCH_TOKENS // tokens.shape[1]
        parts = [slice(first, first + rows) for first in range(0, len(tokens), rows)]
        advantages, returns = self.advantages(tokens, parts)
        for part in parts:
            logprobs = self.logprobs(self.policy, tokens[part])
            ratio, advantage = (logprobs - logprobs.detach()).exp(), advantages[part]
            loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2)).mean()
            if self.workload.critic:
                misses = self.values(self.critic, tokens[part, :-1]) - returns[part]
                loss = loss + 0.5 * misses.square().mean()
            torch.autograd.backward(loss / len(parts))
        for learner in self.learners:
            learner.update()

    def now(self) -> float:
        if self.workload.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def time_steps(self, steps: int) -> list[Seconds]:
        workload = self.workload
        results = []
        for step in range(steps):
            prompts = torch.tensor(workload.prompt_ids(step), device=workload.device)
            started = self.now()
            tokens = self.generate(prompts.repeat_interleave(workload.group, 0))
            generated = self.now()
            if workload.task != "generate":
                self.train(tokens)
            results.append({"generate": generated - started, "total": self.now() - started})
        return results


def time_steps(workload: Workload, steps: int) -> list[Seconds]:
    return Models(workload).time_steps(steps)
