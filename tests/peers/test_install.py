"""pip installs Baton into a fresh environment, where it trains from a real Jupyter kernel.

These take minutes, so they run only with `-m install`. The git URL gives the last commit.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from baton import SOURCE

pytestmark = pytest.mark.install

NO_CUDA = "--config-settings=setup-args=-Dcuda=disabled"
DEFINE = """
import os, pathlib, time
import baton, datasets

rows = datasets.Dataset.from_dict({"prompt": list("abcdefgh"), "bonus": list(range(8))})
SCALE = 0.5

def long_enough(completions, bonus, trainer_state, **kwargs):
    if trainer_state.global_step == 3 and pathlib.Path("hold").exists():
        print("holding")
        while pathlib.Path("hold").exists():
            time.sleep(0.05)
    return [SCALE * len(text) + extra for text, extra in zip(completions, bonus)]

job = {
    "task": "grpo", "model": "model", "device": "cpu", "output_dir": "out",
    "data": {"train": rows.shuffle(seed=1)}, "rewards": [long_enough],
    "generation": {"max_new_tokens": 8, "samples_per_prompt": 4},
    "training": {"steps": 6, "batch_size": 2, "learning_rate": 1e-3},
}
pathlib.Path("hold").touch()
"""
BROKEN = """def broken(completions):
    return {}["no such key"]
baton.train(job | {"rewards": [broken], "output_dir": "broken"})
"""
TRAIN = "run = baton.train(job)"
CELLS = {
    "define": {"code": DEFINE},
    "interrupted": {"code": TRAIN, "interrupt_at": "holding"},
    "checkpoints": {"code": "print(*os.listdir('out/checkpoints'))"},
    "release": {"code": "pathlib.Path('hold').unlink()"},
    "resumed": {"code": TRAIN},
    "whole": {"code": "whole = baton.train(job | {'output_dir': 'whole'})"},
    "results": {"code": "print([m['step'] for m in run.metrics], run.final)"},
    "broken": {"code": BROKEN},
    "mistake": {"code": "baton.train(job | {'trainig': {}})"},
}


def run(*command, **options):
    """As from a user's shell, in which the environment is not even activated."""
    ours = ("BATON_", "PYTHON", "VIRTUAL_ENV", "JUPYTER")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    variables |= options.pop("env", {})
    return subprocess.run(command, env=variables, capture_output=True, text=True, **options)


def succeed(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_installs_and_trains_in_a_notebook(tmp_path, origin):
    succeed(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    install = [programs / "pip", "install", "--no-compile"]
    if origin == "wheel":
        succeed(programs / "pip", "wheel", NO_CUDA, "--no-deps", "--wheel-dir", tmp_path, SOURCE)
        succeed(*install, *tmp_path.glob("baton-*-py3-none-linux_*.whl"))
    else:
        succeed(*install, NO_CUDA, f"git+{SOURCE.as_uri()}")
    installed = json.loads(succeed(programs / "pip", "list", "--format=json"))
    assert {one["name"] for one in installed} <= {"baton", "cloudpickle", "pip", "setuptools"}
    assert list(tmp_path.glob("venv/lib/*/site-packages/baton/py.typed"))
    assert "usage" in succeed(programs / "inspect", "--help")

    # The build's own pyarrow is gone by now, and there is no other.
    shutil.copytree(SOURCE / "tests/fixtures/models/qwen2", tmp_path / "model")
    model = {"path": "model", "chat_template": "{{ messages[0].content }}"}
    data = {"train": str(SOURCE / "tests/fixtures/data/verl.parquet")}
    job = {"task": "generate", "model": model, "data": data, "output_dir": "out"}
    preview = [programs / "coordinator", "--config", "/dev/stdin", "--preview"]
    assert "3,000 rows" in succeed(*preview, input=json.dumps(job), cwd=tmp_path)

    succeed(*install, "datasets", "ipykernel")
    driver = shutil.copy(Path(__file__).with_name("notebook_driver.py"), tmp_path)
    cells = json.dumps(list(CELLS.values()))
    home = {"IPYTHONDIR": str(tmp_path / "ipython"), "JUPYTER_DATA_DIR": str(tmp_path / "jupyter")}
    printed = succeed(programs / "python", driver, input=cells, cwd=tmp_path, env=home)
    seen = dict(zip(CELLS, json.loads(printed), strict=True))

    errors = {name: cell["error"] for name, cell in seen.items() if cell["error"]}
    assert list(errors) == ["interrupted", "broken", "mistake"], errors
    assert errors["interrupted"].endswith("resumes from the checkpoint of step 3")
    assert re.fullmatch(r"baton.Error: .*trainig.*\nhint: .*training.*", errors["mistake"])
    assert "line 2: KeyError" in errors["broken"]
    assert 'return {}["no such key"]' in seen["broken"]["stdout"]
    assert "step-3" in seen["checkpoints"]["stdout"].split()
    assert seen["results"]["stdout"] == f"[1, 2, 3, 4, 5, 6] {tmp_path / 'out/final'}\n"
    weights = [
        (tmp_path / out / "final/model.safetensors").read_bytes() for out in ("out", "whole")
    ]
    assert weights[0] == weights[1] != (tmp_path / "model/model.safetensors").read_bytes()
    progress = seen["resumed"]["stdout"]
    assert "█ step 6/6" in progress and "\x1b" not in progress and not seen["resumed"]["stderr"]


def test_missing_libraries_are_named_with_their_packages(tmp_path):
    nothing = {"PKG_CONFIG_LIBDIR": str(tmp_path), "PKG_CONFIG_PATH": "", "CMAKE": "false"}
    result = run(sys.executable, "-m", "pip", "wheel", SOURCE, env=nothing, cwd=tmp_path)
    assert result.returncode != 0
    assert re.search("apt-get install .*libjansson-dev .*libzmq3-dev", result.stderr)
