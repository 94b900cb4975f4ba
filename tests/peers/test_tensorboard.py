"""TensorBoard's own reader finds each figure of the .jsonl files, once, after a resume too."""

import shutil

import baton
import pytest

accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

FIXTURES = baton.SOURCE / "tests" / "fixtures"


def train(output_dir, steps):
    return baton.run(
        output_dir,
        task="grpo",
        model=FIXTURES / "models" / "llama",
        data={"train": FIXTURES / "jobs" / "prompts.jsonl", "eval_fraction": 0.2, "chat": False},
        rewards=[{"builtin": "regex", "pattern": "a", "name": "größe"}],
        generation={"max_new_tokens": 8},
        training={"steps": steps, "batch_size": 2},
        checkpoint={"every": 2, "keep": "all"},
        eval={"every": 2},
    )


def flatten(line, prefix):
    for key, value in line.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}/")
        elif key != "step" and value is not None:
            yield (prefix or "train/") + key, pytest.approx(value, rel=1e-6)


def assert_same_figures(output_dir):
    expected = {}
    for name, prefix in [("metrics.jsonl", ""), ("eval.jsonl", "eval/")]:
        for line in baton.read_lines(output_dir / name):
            for tag, value in flatten(line, prefix):
                expected.setdefault(tag, []).append((line["step"], value))
    assert {"train/loss", "seconds/total", "rewards/größe", "eval/reward"} <= expected.keys()

    events = accumulator.EventAccumulator(str(output_dir / "tensorboard")).Reload()
    tags = events.Tags()["scalars"]
    assert {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in tags} == expected


def test_a_run(tmp_path):
    assert_same_figures(train(tmp_path / "run", 3))


def test_steps_that_a_resume_repeats_are_replaced(tmp_path):
    output_dir = train(tmp_path / "run", 4)
    before = baton.read_lines(output_dir / "metrics.jsonl")
    shutil.rmtree(output_dir / "checkpoints" / "step-4")
    after = baton.read_lines(train(output_dir, 6) / "metrics.jsonl")
    assert after[:2] == before[:2] and after[2]["seconds"] != before[2]["seconds"]
    assert_same_figures(output_dir)
