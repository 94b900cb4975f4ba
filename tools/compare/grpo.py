"""GRPO on the sums of two digits, with the same rows, settings and reward function."""

from statistics import mean

from chart import Panel
from training import COLOURS, Row, Runs, write_lines

LAST_STEPS = 5


def sum_row(a: int, b: int) -> Row:
    system = {"role": "system", "content": "Be brief."}
    question = {"role": "user", "content": f"What is {a}+{b}?"}
    return {"prompt": [system, question], "answer": str(a + b)}


def compare(runs: Runs) -> Panel:
    sums = [sum_row(a, b) for a in range(10) for b in range(10)]
    runs.train(write_lines(runs.output / "sums.jsonl", sums))
    for engine in COLOURS:
        seeds = runs.values(engine, "metrics.jsonl", "reward")
        average = [mean(step) for step in zip(*seeds, strict=True)]
        ends = ", ".join(f"{mean(rewards[-LAST_STEPS:]):.2f}" for rewards in seeds)
        print(
            f"{engine}: reward {average[0]:.2f} at step 1, {mean(average):.2f} over all steps, "
            f"{mean(average[-LAST_STEPS:]):.2f} over the last {LAST_STEPS} (by seed: {ends})"
        )
    return Panel("GRPO: reward", runs.curves("reward"), low=-1, high=1)
