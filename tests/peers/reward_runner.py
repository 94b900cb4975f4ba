"""Computes one reward for samples that a test makes up, with no model."""

import json
import subprocess
import sys

from baton import BUILD


def values_of(reward, samples, folder):
    """`samples` are as tests/rewards/batch.h has them, and form one group."""
    if "python" in reward:
        reward = reward | {"interpreter": sys.executable}
    config = {"task": "score", "output_dir": "out", "data": {"train": "x"}, "rewards": [reward]}
    (folder / "run.json").write_text(json.dumps(config))
    result = subprocess.run(
        [BUILD / "tests" / "rewards" / "rewards_run", folder / "run.json"],
        input=json.dumps(samples),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return [float(line) for line in result.stdout.splitlines()]
