"""The trl package's reward functions give the same values through Baton as when called."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
from baton import BUILD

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

    reward = {"python": f"trl.rewards:{name}", "kwargs": kwargs, "interpreter": sys.executable}
    config = {"task": "score", "output_dir": "out", "data": {"train": "x"}, "rewards": [reward]}
    (tmp_path / "run.json").write_text(json.dumps(config))
    samples = [
        {"prompt": PROMPT, "completion": text, "completion_ids": ids, "row": {"solution": SOLUTION}}
        for text, ids in zip(TEXTS, IDS, strict=True)
    ]
    result = subprocess.run(
        [BUILD / "tests" / "rewards" / "rewards_run", tmp_path / "run.json"],
        input=json.dumps(samples),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert [float(line) for line in result.stdout.splitlines()] == expected
