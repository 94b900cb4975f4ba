"""A data set by name, config and split has the rows that `datasets` loads from the same files."""

import json
import re
import subprocess

import baton
import datasets
import pytest
from mock_hub import hub_variables, serve_hub

CONFIGS = """---
license: mit
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - split: held_out
    path: [main/z.jsonl, main/a.jsonl]
- config_name: "2.0"
  default: true
  data_files: "two/*.jsonl"
- {config_name: folder, data_dir: third}
---
# A card
"""
# The card, and the files.
REPOSITORIES = {
    "configs": (
        CONFIGS,
        "main/train-1.jsonl main/train-0.jsonl main/a.jsonl main/z.jsonl two/test.jsonl "
        "third/train.jsonl third/dev.jsonl",
    ),
    "shards": (
        "# No YAML\n",
        "data/train-00000-of-00002.jsonl data/train-00001-of-00002.jsonl "
        "data/test_sft-00000-of-00001-abc.jsonl test.jsonl",
    ),
    "folders": (None, "train/a.jsonl train/deep/test.jsonl x/my-eval/b.jsonl valid.jsonl"),
    "names": (
        "---\nlicense: mit\n---\n",
        "a/train.jsonl b/x_train_2.jsonl contest.jsonl val.jsonl my.test.jsonl train.py",
    ),
    "plain": (None, "b.jsonl a/c.jsonl notes.txt .hidden.jsonl __cache__/d.jsonl"),
}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """Serves the repositories on loopback. Each file's one row is its own name."""
    root = tmp_path_factory.mktemp("hub")
    for name, (card, files) in REPOSITORIES.items():
        for file in files.split():
            (root / name / file).parent.mkdir(parents=True, exist_ok=True)
            (root / name / file).write_text(json.dumps({"text": file}) + "\n")
        if card:
            (root / name / "README.md").write_text(card)
    with serve_hub(root) as address:
        yield root, address


def preview(hub, folder, data, **variables):
    model = str(baton.SOURCE / "tests" / "fixtures" / "models" / "gpt2")
    job = dict(task="sft", model=model, output_dir="out", data=data)
    (folder / "run.json").write_text(json.dumps(job))
    command = [baton.BUILD / "coordinator" / "coordinator", "--config", folder / "run.json"]
    ours = hub_variables(hub[1], folder / "home") | variables
    result = subprocess.run([*command, "--preview=99"], env=ours, capture_output=True, text=True)
    rows = re.findall(r"│ (.*)<\|end\|>", result.stdout)
    return [row.replace("⟦", "") for row in rows], result


@pytest.mark.parametrize(
    "name, config",
    [(name, None) for name in REPOSITORIES] + [("configs", "main"), ("configs", "folder")],
)
def test_each_split_has_the_files_that_datasets_reads(hub, tmp_path, name, config):
    theirs = datasets.load_dataset(str(hub[0] / name), config, cache_dir=str(tmp_path / "theirs"))
    for split, rows in theirs.items():
        data = dict(train=f"hf://datasets/owner/{name}", config=config, split=split)
        assert preview(hub, tmp_path, data)[0] == list(rows["text"]), split
    _, result = preview(hub, tmp_path, data | dict(split="train[:10%]"))
    assert result.returncode == 2
    assert set(re.search("may be: (.*);", result.stderr)[1].split(", ")) == set(theirs)


def test_a_mixture_and_its_held_out_rows_download_only_their_files_and_work_offline(hub, tmp_path):
    address = "hf://datasets/owner/configs"
    parts = [dict(path=address, weight=1), dict(path=address, config="folder", weight=2)]
    data = dict(train=parts, eval=address, config="main", eval_split="held_out")
    for variables in [{}, dict(HF_HUB_OFFLINE="1")]:
        rows, result = preview(hub, tmp_path, data, **variables)
        assert rows == ["main/train-0.jsonl", "main/train-1.jsonl", "third/train.jsonl"]
        assert "held out   2 rows" in result.stdout
        assert "data.train.1: an epoch draws 2 from its 1" in result.stdout
    assert len(list(tmp_path.glob("home/**/snapshots/**/*.jsonl"))) == 5


def test_a_wrong_config_is_answered_with_the_right_ones(hub, tmp_path):
    _, result = preview(hub, tmp_path, dict(train="hf://datasets/owner/configs", config="mian"))
    assert result.returncode == 2 and "one of: main, 2.0, folder" in result.stderr
