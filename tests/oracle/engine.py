"""What a run.json should do, in plain PyTorch: float64, one sequence at a time, autograd.

It shares nothing with Baton but the random numbers of common/base/random.h.
"""

import json
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from models import policy_class
from peft import PeftModel, get_peft_model_state_dict
from tokenizers import Tokenizer
from torch.nn.functional import softplus
from transformers import AutoModelForSequenceClassification, MinPLogitsWarper, get_scheduler

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
RANDOM_SAMPLING = 3
DRAW_MARGIN = 1e-5  # of probability; fp32 rounding moves a boundary by about a tenth of this

PRESET_KEYS = ("advantage", "average", "ratio", "clip_low", "clip_high", "kl_coef", "kl_in")
PRESETS = {
    "ppo": ("gae", "token", "token", 0.2, 0.2, 0.01, "reward"),
    "grpo": ("group", "token", "token", 0.2, 0.2, 0, "loss"),
    "dapo": ("group", "token", "token", 0.2, 0.28, 0, "loss"),
    "dr_grpo": ("group_mean", "constant", "token", 0.2, 0.2, 0, "loss"),
    "gspo": ("group", "sequence", "sequence", 3e-4, 4e-4, 0, "loss"),
    "rloo": ("leave_one_out", "sequence_sum", "token", 0.2, 0.2, 0.05, "reward"),
    "reinforce++": ("return", "token", "token", 0.2, 0.2, 0.01, "reward"),
    "distill": ("group", "token", "token", 0.2, 0.2, 0, "loss"),
}
GROUP_BASELINES = {
    "group": lambda r: (r - r.mean()) / (r.std() + 1e-4),
    "group_mean": lambda r: r - r.mean(),
    "leave_one_out": lambda r: r - (r.sum() - r) / (len(r) - 1),
}
SIDES = "chosen", "rejected"
SCHEDULES = dict(constant="constant_with_warmup", linear="linear", cosine="cosine")


class CloseCall(Exception):
    """Rounding could change which token is drawn, so this seed makes a flaky test."""


def random_bits(key, *counters):
    for counter in counters:
        key = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
        key ^= key >> 31
    return key


def locate(path):
    """Follows the links `models` and `data` that tests/jobs/job.c puts beside each run.json."""
    link, rest = path.split("/", 1)
    return FIXTURES / {"models": "models", "data": "jobs"}[link] / rest


def read_rows(path):
    return [json.loads(line) for line in locate(path).read_text().splitlines()]


class Model:
    def __init__(self, entry, scalar=False):
        entry = {"path": entry} if isinstance(entry, str) else entry
        folder = locate(entry["path"])
        kind = AutoModelForSequenceClassification if scalar else policy_class(folder)
        self.net = kind.from_pretrained(folder, dtype=torch.float64, experts_implementation="eager")
        self.end = self.net.config.eos_token_id
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.origin = entry.get("adapter", entry["path"])
        if "adapter" in entry:
            self.net = PeftModel.from_pretrained(self.net, locate(self.origin), is_trainable=True)
        self.net.double().eval()
        self.start = self.weights()

    def weights(self):
        named = dict(self.net.named_parameters())
        if isinstance(self.net, PeftModel):  # by default it would look its base up on the hub
            named = get_peft_model_state_dict(self.net, save_embedding_layers=False)
        return {name: tensor.detach().clone() for name, tensor in named.items()}

    def encode(self, row, column="completion"):
        """Returns the ids of a row, and the index of the first one that is predicted."""
        if "text" in row:
            return self.tokenizer.encode(row["text"]).ids, 1
        prompt = self.tokenizer.encode(row["prompt"]).ids
        ids = self.tokenizer.encode(row["prompt"] + row.get(column, "")).ids
        assert ids[: len(prompt)] == prompt, "a token straddles the end of the prompt"
        return ids, len(prompt)

    def ended(self, ids):
        return ids if ids[-1] == self.end else ids + [self.end]

    def distributions(self, ids, temperature=1):
        logits = self.net(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
        return (logits / (temperature or 1)).log_softmax(-1)

    def predict(self, ids, start, temperature=1):
        """Returns the log-prob of each of ids[start:], and the entropy it was drawn with."""
        rows = self.distributions(ids, temperature)[start - 1 : -1]
        return rows[range(len(rows)), ids[start:]], -(rows.exp() * rows).sum(-1)

    def values(self, ids):
        body = self.net.base_model(torch.tensor([ids]), use_cache=False)
        return self.net.score(body.last_hidden_state)[0, :, 0]

    def reward(self, ids):
        return self.net(torch.tensor([self.ended(ids)]), use_cache=False).logits[0, 0]

    def cross_entropy(self, rows):
        encoded = [self.encode(row) for row in rows]
        return -torch.cat([self.predict(self.ended(ids), at)[0] for ids, at in encoded]).mean()


class Optimizer:
    def __init__(self, model, training, learning_rate):
        self.training = training
        self.parameters = [p for p in model.net.parameters() if p.requires_grad]
        decay = training.get("weight_decay", 0)
        self.adamw = torch.optim.AdamW(
            [dict(params=[p], weight_decay=decay * (p.dim() > 1)) for p in self.parameters],
            lr=learning_rate,
            betas=training.get("betas", (0.9, 0.95)),
            eps=training.get("eps", 1e-8),
        )
        name = SCHEDULES[training.get("schedule", "constant")]
        warmup = training.get("warmup_steps", 0)
        self.schedule = get_scheduler(name, self.adamw, warmup, training["steps"])

    def update(self, loss):
        """Returns the gradient's norm before clipping."""
        self.adamw.zero_grad()
        loss.backward()
        limit = self.training.get("max_grad_norm", 1) or math.inf
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, limit)
        self.adamw.step()
        return norm.item()


@dataclass
class Sample:
    ids: list
    start: int
    record: dict  # its line of samples.jsonl
    old: torch.Tensor = None
    reference: torch.Tensor = None
    values: torch.Tensor = None
    advantages: torch.Tensor = None
    returns: torch.Tensor = None


def draw(logprobs, generation, uniform):
    chances = logprobs.exp()
    ranked = chances.sort(descending=True).values
    if generation.get("temperature") == 0:
        if ranked[0] / ranked[1] < 1 + 2 * DRAW_MARGIN:
            raise CloseCall
        return int(chances.argmax())
    ranked = ranked[: generation.get("top_k")]
    if "top_p" in generation:
        ranked = ranked[: int((ranked.cumsum(0) < generation["top_p"] * ranked.sum()).sum()) + 1]
    if "min_p" in generation:
        ranked = ranked[
            MinPLogitsWarper(generation["min_p"])(None, ranked.log()[None])[0].isfinite()
        ]
    running = (chances * (chances >= ranked[-1])).cumsum(0) / ranked.sum()
    if (running - uniform).abs().min() < DRAW_MARGIN:
        raise CloseCall
    return int((running <= uniform).sum())


def discounted(terms, factor):
    sums = terms.clone()
    for index in reversed(range(len(terms) - 1)):
        sums[index] += factor * sums[index + 1]
    return sums


class Job:
    """Runs a configuration. `limits` counts how often each clamp changed a number."""

    def __init__(self, config):
        self.config, self.task = config, config["task"]
        self.training = config.get("training", {})
        self.generation = config.get("generation", {})
        self.temperature = self.generation.get("temperature", 1)
        self.algorithm = dict(zip(PRESET_KEYS, PRESETS.get(self.task, ()), strict=False))
        self.algorithm |= config.get("algorithm", {})
        self.rows = read_rows(config["data"]["train"])[: config["data"].get("limit")]
        self.policy = Model(config["model"], scalar=self.task == "reward")
        self.reference = None
        if self.task == "dpo" or self.algorithm.get("kl_coef"):
            self.reference = Model(config.get("reference", config["model"]))
        self.teacher = Model(config["teacher"]) if "teacher" in config else None
        self.critic = Model(config["critic"], scalar=True) if "critic" in config else None
        self.judges = [(Model(r["model"], scalar=True), r) for r in config.get("rewards", [])]
        self.metrics, self.samples, self.limits = [], [], Counter()
        self.outputs = {}  # folder of output_dir: (the model it started as, its weights)

    def run(self):
        if self.task == "score":
            self.score()
        elif self.task == "generate":
            self.generate(1, range(len(self.rows)))
        else:
            self.train()
        return self

    @torch.no_grad()
    def score(self):
        for index, row in enumerate(self.rows):
            ids, start = self.policy.encode(row)
            record = dict(row=index, logprobs=self.policy.predict(ids, start)[0].tolist())
            self.samples.append(record | self.judge(ids))

    def judge(self, ids):
        terms = [entry.get("weight", 1) * model.reward(ids).item() for model, entry in self.judges]
        return dict(reward=sum(terms)) if terms else {}

    @torch.no_grad()
    def generate(self, step, rows):
        count = self.generation.get("samples_per_prompt", 1)
        groups = [[self.sample(step, row, index) for index in range(count)] for row in rows]
        self.samples += [sample.record for group in groups for sample in group]
        return groups

    def sample(self, step, row, index):
        key = random_bits(self.config["seed"], RANDOM_SAMPLING, step, row, index)
        ids, start = self.policy.encode(self.rows[row])
        logprobs, finish = [], "length"
        while finish == "length" and len(logprobs) < self.generation["max_new_tokens"]:
            last = self.policy.distributions(ids, self.temperature)[-1]
            ids.append(draw(last, self.generation, (random_bits(key, len(ids) - 1) >> 40) / 2**24))
            logprobs.append(last[ids[-1]].item())
            if ids[-1] == self.policy.end and not self.generation.get("ignore_eos"):
                finish = "stop"
        record = dict(step=step, row=row, sample=index, completion_ids=ids[start:])
        record |= dict(logprobs=logprobs, finish=finish) | self.judge(ids)
        return Sample(ids, start, record, old=torch.tensor(logprobs, dtype=torch.float64))

    def train(self):
        self.optimizer = Optimizer(self.policy, self.training, self.training["learning_rate"])
        if self.critic:
            rate = self.config["critic"]["learning_rate"]
            self.critic_optimizer = Optimizer(self.critic, self.training, rate)
        size, decay = self.training["batch_size"], self.training.get("ema")
        average = self.policy.weights()
        for step in range(1, self.training["steps"] + 1):
            rows = range((step - 1) * size, step * size)
            take_step = self.reinforce if self.task in PRESETS else self.supervise
            metrics = take_step(step, rows)
            rate = self.optimizer.schedule.get_last_lr()[0]
            self.metrics.append(dict(step=step, learning_rate=rate) | metrics)
            self.optimizer.schedule.step()
            if self.critic:
                self.critic_optimizer.schedule.step()
            if decay:
                average = {n: w.lerp(average[n], decay) for n, w in self.policy.weights().items()}
        folder = "final-adapter" if isinstance(self.policy.net, PeftModel) else "final"
        self.outputs[folder] = self.policy, self.policy.weights()
        if self.critic:
            self.outputs["final-critic"] = self.critic, self.critic.weights()
        if decay:
            self.outputs["final-ema"] = self.policy, average

    def supervise(self, step, indices):
        rows, metrics = [self.rows[index] for index in indices], {}
        if self.task == "sft":
            loss = self.policy.cross_entropy(rows)
        else:
            z = torch.stack([self.merit(r, "chosen") - self.merit(r, "rejected") for r in rows])
            loss = self.pair_losses(rows, z).mean()
            if weight := self.algorithm.get("sft_coef"):
                answers = [row | dict(completion=row["chosen"]) for row in rows]
                loss = loss + weight * self.policy.cross_entropy(answers)
            if z.abs().min() > 1e-3:
                metrics["accuracy"] = (z > 0).double().mean().item()
        return metrics | dict(loss=loss.item(), grad_norm=self.optimizer.update(loss))

    def pair_losses(self, rows, z):
        kind = self.algorithm.get("loss", "sigmoid")
        if kind == "ipo":
            gaps = [self.gains(r, "chosen").mean() - self.gains(r, "rejected").mean() for r in rows]
            return (torch.stack(gaps) - 1 / (2 * self.algorithm.get("beta", 0.1))) ** 2
        if kind == "apo_zero":
            chosen, rejected = (torch.stack([self.merit(r, side) for r in rows]) for side in SIDES)
            return 1 - chosen.sigmoid() + rejected.sigmoid()
        smoothing = self.algorithm.get("label_smoothing", 0)
        return (1 - smoothing) * softplus(-z) + smoothing * softplus(z)

    def gains(self, row, column):
        """How far each token's log-prob is above the reference's."""
        ids, start = self.policy.encode(row, column)
        ours, theirs = (m.predict(m.ended(ids), start)[0] for m in (self.policy, self.reference))
        return ours - theirs.detach()

    def merit(self, row, column):
        if self.task == "reward":
            return self.policy.reward(self.policy.encode(row, column)[0])
        return self.algorithm.get("beta", 0.1) * self.gains(row, column).sum()

    def reinforce(self, step, rows):
        groups = self.generate(step, rows)
        if self.judges:
            self.estimate_advantages(groups)
        metrics = self.consult_teacher(groups) if self.teacher else {}
        count = self.training.get("minibatches", 4 if self.task in ("dapo", "gspo") else 1)
        updates = []
        for part in list(range(count)) * self.training.get("passes", 1):
            share = groups[part * len(groups) // count : (part + 1) * len(groups) // count]
            samples = [sample for group in share for sample in group]
            if self.algorithm.get("mask_truncated"):
                kept = [sample for sample in samples if sample.record["finish"] == "stop"]
                self.limits["mask_truncated"] += 0 < len(kept) < len(samples)
                samples = kept
            updates.append({})
            if step > self.config.get("critic", {}).get("warmup_steps", 0):
                loss = self.policy_loss(samples)
                updates[-1] = dict(loss=loss.item(), grad_norm=self.optimizer.update(loss))
            if self.critic:
                loss = torch.cat([self.value_losses(sample) for sample in samples]).mean()
                self.critic_optimizer.update(loss)
                updates[-1]["value_loss"] = loss.item()
        return metrics | {key: fmean(update[key] for update in updates) for key in updates[0]}

    @torch.no_grad()
    def consult_teacher(self, groups):
        weight, gaps = self.algorithm.get("teacher_coef", int(self.task == "distill")), []
        for s in (sample for group in groups for sample in group):
            gaps.append(self.teacher.predict(s.ids, s.start, self.temperature)[0] - s.old)
            s.advantages = weight * gaps[-1] + (s.advantages if self.judges else 0)
            s.record["advantage"] = s.advantages.mean().item()
        return dict(teacher_kl=-torch.cat(gaps).mean().item())

    def token_rewards(self, sample):
        reward = sample.record["reward"]
        if buffer := self.algorithm.get("overlong_tokens"):
            spare = self.generation["max_new_tokens"] - buffer - len(sample.old)
            reward += min(0, spare / buffer)
            del sample.record["reward"]  # the log may show it with or without the penalty
        limit = self.algorithm.get("reward_clip", 10 if self.task == "ppo" else math.inf)
        self.limits["reward_clip"] += abs(reward) > limit
        rewards = torch.zeros_like(sample.old)
        if self.reference and self.algorithm["kl_in"] == "reward":
            rewards -= self.algorithm["kl_coef"] * (sample.old - sample.reference)
        rewards[-1] += max(-limit, min(limit, reward))
        return rewards

    @torch.no_grad()
    def estimate_advantages(self, groups):
        samples = [sample for group in groups for sample in group]
        kind, gamma = self.algorithm["advantage"], self.algorithm.get("gamma", 1)
        for s in samples if self.reference else []:
            s.reference = self.reference.predict(s.ids, s.start, self.temperature)[0]
        if kind in GROUP_BASELINES:
            for group in groups:
                totals = torch.stack([self.token_rewards(s).sum() for s in group])
                for s, advantage in zip(group, GROUP_BASELINES[kind](totals), strict=True):
                    s.advantages, s.record["advantage"] = advantage, advantage.item()
            return
        for s in samples:
            if kind == "return":
                s.advantages = discounted(self.token_rewards(s), gamma)
                continue
            s.values = self.critic.values(s.ids)[s.start - 1 : -1]
            following = torch.cat([s.values[1:], s.values.new_zeros(1)])
            errors = self.token_rewards(s) + gamma * following - s.values
            s.advantages = discounted(errors, gamma * self.algorithm.get("lambda", 1))
            s.returns = s.advantages + s.values
        if self.algorithm.get("whiten", True):
            every = torch.cat([s.advantages for s in samples])
            for s in samples:
                s.advantages = (s.advantages - every.mean()) / (every.var() + 1e-8).sqrt()

    def clip(self, sample, _logprobs, ratio):
        options, advantages = self.algorithm, sample.advantages
        plain = -advantages * ratio
        clipped = -advantages * ratio.clamp(1 - options["clip_low"], 1 + options["clip_high"])
        self.limits["clip_low"] += int(((clipped > plain) & (ratio < 1)).sum())
        self.limits["clip_high"] += int(((clipped > plain) & (ratio > 1)).sum())
        losses = torch.maximum(plain, clipped)
        if cap := options.get("dual_clip"):
            capped = (advantages < 0) & (losses > -cap * advantages)
            self.limits["dual_clip"] += int(capped.sum())
            losses = torch.where(capped, -cap * advantages, losses)
        return losses

    def cispo(self, sample, logprobs, ratio):
        weight = ratio.detach().clamp(
            1 - self.algorithm["clip_low"], 1 + self.algorithm["clip_high"]
        )
        self.limits["clip_low"] += int((weight > ratio).sum())
        self.limits["clip_high"] += int((weight < ratio).sum())
        return -sample.advantages * weight * logprobs

    def dppo(self, sample, logprobs, ratio):
        change = logprobs.exp() - sample.old.exp()
        fell = (sample.advantages <= 0) & (change < -self.algorithm["clip_low"])
        rose = (sample.advantages > 0) & (change > self.algorithm["clip_high"])
        weight = ratio.detach().clamp(max=self.algorithm["dual_clip"])
        self.limits["clip_low"] += int(fell.sum())
        self.limits["clip_high"] += int(rose.sum())
        self.limits["dual_clip"] += int(((weight < ratio) & ~fell & ~rose).sum())
        return -sample.advantages * weight * logprobs * ~(fell | rose)

    def token_losses(self, sample):
        options = self.algorithm
        logprobs, entropy = self.policy.predict(sample.ids, sample.start, self.temperature)
        change = logprobs - sample.old
        ratio = (
            change.mean().expand_as(change) if options["ratio"] == "sequence" else change
        ).exp()
        losses = getattr(self, options.get("loss", "clip"))(sample, logprobs, ratio)
        if self.reference and options["kl_in"] == "loss":
            gap = sample.reference - logprobs
            losses = losses + options["kl_coef"] * (gap.exp() - gap - 1)
        return losses - options.get("entropy_coef", 0) * entropy

    def policy_loss(self, samples):
        losses = [self.token_losses(sample) for sample in samples]
        total = torch.cat(losses).sum()
        loss = {
            "token": torch.cat(losses).mean(),
            "sequence": torch.stack([each.mean() for each in losses]).mean(),
            "sequence_sum": total / len(samples),
            "constant": total / (len(samples) * self.generation["max_new_tokens"]),
        }[self.algorithm["average"]]
        if weight := self.algorithm.get("pretrain_coef"):
            rows = read_rows(self.config["data"]["pretrain"])
            assert len(rows) == 1, "with one row it does not matter how many a step takes"
            loss = loss + weight * self.policy.cross_entropy(rows)
        return loss

    def value_losses(self, sample):
        reach = self.algorithm.get("value_clip", 0.2)
        values = self.critic.values(sample.ids)[sample.start - 1 : -1]
        plain = (values - sample.returns) ** 2
        clipped = (values.clamp(sample.values - reach, sample.values + reach) - sample.returns) ** 2
        self.limits["value_clip"] += int((clipped > plain).sum())
        return torch.maximum(plain, clipped) / 2
