"""The trl package's reward functions give the same values through Baton as when called."""

import json
import runpy
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from reward_runner import values_of

trl_rewards = pytest.importorskip("trl.rewards")

PROMPT = [{"role": "user", "content": "What is one third?"}]
TEXTS = [
    "<think>\nDivide.\n</think>\nIt is \\boxed{\\frac{1}{3}}",
    "<think>Guess.</think> \\boxed{\\frac{1}{2}}",
    "\\boxed{\\frac{1}{3}}",
    "<think>\\boxed{\\frac{1}{3}}, but",
]
IDS = [[1, 2, 3], [1, 2, 1, 2, 1, 2, 1], list(range(9)), [5] * 12]
SOLUTION = "$\\frac{1}{3}$"

needs_math = pytest.mark.skipif(not find_spec("math_verify"), reason="math_verify is missing")


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("think_format_reward", {}),
        ("get_soft_overlong_punishment", {"max_completion_len": 10, "soft_punish_cache": 4}),
        ("get_repetition_penalty_reward", {"ngram_size": 2}),
        pytest.param("accuracy_reward", {}, marks=needs_math),
        pytest.param("reasoning_accuracy_reward", {}, marks=needs_math),
        pytest.param("get_cosine_scaled_reward", {"max_len": 16}, marks=needs_math),
    ],
)
def test_function_runs_unchanged(tmp_path, name, kwargs):
    function = getattr(trl_rewards, name)
    expected = (function(**kwargs) if kwargs else function)(
        prompts=[PROMPT] * len(TEXTS),
        completions=[[{"role": "assistant", "content": text}] for text in TEXTS],
        completion_ids=IDS,
        solution=[SOLUTION] * len(TEXTS),
    )
    assert len(set(expected)) > 1

    samples = [
        {"prompt": PROMPT, "completion": text, "completion_ids": ids, "row": {"solution": SOLUTION}}
        for text, ids in zip(TEXTS, IDS, strict=True)
    ]
    assert (
        values_of({"python": f"trl.rewards:{name}", "kwargs": kwargs}, samples, tmp_path)
        == expected
    )


RECORDER = """
import json

def record(trainer_state, log_extra, log_metric, **arguments):
    names = ["epoch", "global_step", "max_steps", "num_train_epochs", "trial_name", "trial_params",
             "is_world_process_zero", "is_local_process_zero", "is_hyper_param_search"]
    arguments["state"] = {name: getattr(trainer_state, name) for name in names}
    with open(RECORD, "w") as file:
        json.dump(arguments, file)
    return [0] * len(arguments["prompts"])
"""


def test_a_function_gets_what_grpo_trainer_gives_it(tmp_path):
    """The rows differ in their columns, and reach the trainer through `datasets`."""
    import torch
    from accelerate import PartialState
    from datasets import load_dataset
    from transformers import TrainerState
    from trl import GRPOTrainer

    rows = [{"prompt": PROMPT, "level": 1}, {"prompt": PROMPT, "tests": ["a"], "completion": "x"}]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    record = tmp_path / "record.json"
    (tmp_path / "recorder.py").write_text(f"RECORD = {str(record)!r}{RECORDER}")

    PartialState(cpu=True)
    trainer = MagicMock(
        accelerator=SimpleNamespace(device=torch.device("cpu"), is_main_process=False),
        reward_funcs=[runpy.run_path(tmp_path / "recorder.py")["record"]],
        reward_processing_classes=[None],
        reward_func_names=["record"],
        environments=None,
        state=TrainerState(epoch=1.75, global_step=7, num_train_epochs=1),
    )
    files = str(tmp_path / "rows.jsonl")
    inputs = list(load_dataset("json", data_files=files, split="train", cache_dir=tmp_path))
    completions = [[{"role": "assistant", "content": text}] for text in TEXTS[:2]]
    GRPOTrainer._calculate_rewards(trainer, inputs, [PROMPT] * 2, completions, IDS[:2])
    expected = json.loads(record.read_text())
    record.unlink()

    samples = [
        {"prompt": PROMPT, "completion": text, "completion_ids": ids, "row": row}
        for text, ids, row in zip(TEXTS, IDS, rows, strict=False)
    ]
    values_of({"python": "recorder.py:record"}, samples, tmp_path)
    assert json.loads(record.read_text()) == expected
