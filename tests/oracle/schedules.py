"""Stores transformers' learning-rate schedules in tests/fixtures/config/schedules.json."""

import json
from pathlib import Path

import torch
from transformers import get_scheduler

STEPS, WARMUP_STEPS = 12, 4
SCHEDULES = {"constant": "constant_with_warmup", "linear": "linear", "cosine": "cosine"}


def factors(name: str) -> list[float]:
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1.0)
    scheduler = get_scheduler(name, optimizer, WARMUP_STEPS, STEPS)
    rates = []
    for _ in range(STEPS):
        rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return rates


def main() -> None:
    path = Path(__file__).parents[1] / "fixtures" / "config" / "schedules.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({ours: factors(name) for ours, name in SCHEDULES.items()}) + "\n")


if __name__ == "__main__":
    main()
