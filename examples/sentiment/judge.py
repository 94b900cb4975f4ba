"""Measures the finished pipeline with two models that took no part in its training."""

import argparse
import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

SENTIMENT_JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FLUENCY_JUDGE = "openai-community/gpt2"


@dataclass(frozen=True)
class Sample:
    prompt: str
    completion: str  # without the end token


def read_samples(job: Path) -> list[Sample]:
    with (job / "samples.jsonl").open(encoding="utf-8") as lines:
        return [Sample(row["prompt"], row["completion"]) for row in map(json.loads, lines)]


def read_final_accuracy(job: Path) -> float:
    with (job / "eval.jsonl").open(encoding="utf-8") as lines:
        return float(json.loads(list(lines)[-1])["accuracy"])


class Judges:
    def __init__(self) -> None:
        self.classifier = pipeline("text-classification", SENTIMENT_JUDGE)
        self.tokenizer = AutoTokenizer.from_pretrained(FLUENCY_JUDGE)
        self.language_model = AutoModelForCausalLM.from_pretrained(FLUENCY_JUDGE)

    def positive_share(self, texts: list[str]) -> float:
        """A text with no letter in it counts as not positive."""
        worded = sorted((text for text in texts if any(map(str.isalpha, text))), key=len)
        verdicts = self.classifier(worded, batch_size=32)
        return sum(verdict["label"] == "POSITIVE" for verdict in verdicts) / len(texts)

    @torch.inference_mode()
    def perplexity(self, samples: list[Sample]) -> float:
        """Over the tokens of all the completions, each completion read after its prompt."""
        total, tokens = 0.0, 0
        for sample in samples:
            prompt = self.tokenizer.encode(sample.prompt)
            completion = self.tokenizer.encode(sample.completion)
            logits = self.language_model(torch.tensor([prompt + completion])).logits[0]
            total += torch.nn.functional.cross_entropy(
                logits[len(prompt) - 1 : -1],
                torch.tensor(completion, dtype=torch.long),
                reduction="sum",
            ).item()
            tokens += len(completion)
        return math.exp(total / tokens)


def distinct_share(texts: list[str]) -> float:
    """Texts that differ only in letter case, spaces or punctuation count as one."""
    return len({"".join(filter(str.isalnum, text.casefold())) for text in texts}) / len(texts)


def report(accuracy: float, before: list[Sample], after: list[Sample]) -> None:
    judges = Judges()
    jobs = (before, after)
    alone = [[sample.completion for sample in job] for job in jobs]
    whole = [[sample.prompt + sample.completion for sample in job] for job in jobs]
    shares = {
        "positive": map(judges.positive_share, alone),
        "positive, read with the prompt": map(judges.positive_share, whole),
        "distinct": map(distinct_share, alone),
    }
    print(f"held-out pairs that the reward model gets right: {accuracy:.1%}\n")
    print(f"{f'{len(after)} completions':32}{'SFT':>8}{'PPO':>8}")
    for name, (sft, ppo) in shares.items():
        print(f"{name:32}{sft:8.1%}{ppo:8.1%}")
    sft, ppo = map(judges.perplexity, jobs)
    print(f"{'perplexity under GPT-2':32}{sft:8.1f}{ppo:8.1f}  ({ppo / sft:.2f} times)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "runs",
        type=Path,
        nargs="?",
        default=Path(__file__).parent / "runs",
        help="the pipeline's output_dir (default: the one that run.json names)",
    )
    runs = parser.parse_args().runs
    try:
        accuracy = read_final_accuracy(runs / "reward")
        before, after = read_samples(runs / "before"), read_samples(runs / "after")
    except OSError as error:
        sys.exit(f"error: {error}\nhint: let the pipeline in run.json finish first")
    report(accuracy, before, after)


if __name__ == "__main__":
    main()
