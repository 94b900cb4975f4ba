"""A week's work on a pretrained model and GSM8K: preview, train, evaluate, fork and compare."""

import filecmp
import json
import os
import signal
import subprocess
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from baton import BUILD, read_lines, until
from test_report import BROWSER, Page

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GSM8K = Path(os.environ.get("BATON_TEST_DATA", "missing")).resolve() / "gsm8k"
COORDINATOR = [BUILD / "coordinator" / "coordinator", "--config", "run.yaml"]
FORK = ["--set", "resume_from=runs/first/checkpoints/step-2"]
STEPS = 4

pytestmark = [
    pytest.mark.skipif(not BROWSER, reason="needs Chromium"),
    pytest.mark.skipif(not GSM8K.is_dir(), reason="needs BATON_TEST_DATA"),
]

JOB = """\
# Teaches GSM8K's way of writing an answer.
task: sft
model:
  path: {model}
  lora: {{rank: 8}}
data:
  train: {train}
  eval:
    test: held.jsonl
  limit: 32
  prompt_template: "Solve this. {{{{ question }}}}"
  columns: {{completion: answer}}
  chat: true
training:
  steps: {steps}
  batch_size: 1
  learning_rate: 2e-3
  schedule: cosine
  warmup_ratio: 0.25
eval: {{every: 2}}
checkpoint: {{every: 2, keep: all}}
cluster: {{timeout_seconds: 600}}  # the test holds the job still
device: cpu
output_dir: runs/first
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(MODEL, "config.json"))
    except Exception as error:
        pytest.skip(f"the hub is out of reach: {error}")
    shortest = sorted((GSM8K / "test.jsonl").read_text().splitlines(True)[:50], key=len)[:2]
    (tmp_path / "held.jsonl").write_text("".join(shortest))
    job = JOB.format(model=MODEL, train=GSM8K / "train.jsonl", steps=STEPS)
    (tmp_path / "run.yaml").write_text(job)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def coordinator(*arguments):
    result = subprocess.run([*COORDINATOR, *arguments], capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    return result.stdout


def inspect(*arguments):
    return json.loads(subprocess.check_output([BUILD / "tools" / "inspect", "--json", *arguments]))


def rendered(tokenizer, row):
    """The prompt, and the answer with its end token."""
    prompt = [{"role": "user", "content": f"Solve this. {row['question']}"}]
    text = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
    return text, row["answer"] + tokenizer.eos_token


@torch.no_grad()
def loss_in_transformers(folder, tokenizer, rows):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    losses = []
    for row in rows:
        prompt, answer = (tokenizer.encode(text) for text in rendered(tokenizer, row))
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        losses.append(-logits.log_softmax(-1)[range(len(answer)), answer])
    return torch.cat(losses).mean().item()


def train_and_evaluate_midway(folder):
    """The job stops itself before its last step, so that it is sure to be running meanwhile."""
    (folder / "faults").mkdir()
    point = folder / "faults" / f"step-{STEPS}.begin"
    point.write_text(str(signal.SIGSTOP.value))
    job = subprocess.Popen(COORDINATOR, env=os.environ | {"BATON_FAULTS": str(point.parent)})
    try:
        until(lambda: not point.exists() or job.poll() is not None, seconds=900)
        evaluation = json.loads(coordinator("--evaluate"))
        assert inspect("runs/first")["running"]
        job.send_signal(signal.SIGCONT)
        assert job.wait(timeout=900) == 0
    finally:
        job.kill()
    return evaluation


def points_by_curve(page):
    points = {}
    for element in page.elements:
        if "data-curve" in element:
            lines = points[element["data-curve"]] = []
        if element.get("class") == "smooth":
            lines.append([float(point.split(",")[0]) for point in element["points"].split()])
    return points


def test_a_week(folder):
    first, same, slower = (folder / "runs" / name for name in ("first", "same", "slower"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    preview = coordinator("--preview", "32").replace("\n│ ", "\n")
    rows = (rendered(tokenizer, row) for row in read_lines(GSM8K / "train.jsonl")[:32])
    assert all(f"{prompt}⟦{answer}⟧" in preview for prompt, answer in rows)
    assert f"{STEPS} steps" in coordinator("--plan") and not first.exists()

    midway = train_and_evaluate_midway(folder)
    before, halfway, after = read_lines(first / "eval.jsonl")
    assert midway == halfway and (midway["step"], midway["set"]) == (2, "test")
    assert after["loss"] < halfway["loss"] < before["loss"]
    assert (first / "checkpoints/best").readlink() == Path(f"step-{STEPS}")
    theirs = loss_in_transformers(first / "final", tokenizer, read_lines(folder / "held.jsonl"))
    assert after["loss"] == pytest.approx(theirs, rel=1e-4)

    coordinator(*FORK, "--set", f"output_dir={same}")
    for name in ("final/model.safetensors", "final-adapter/adapter_model.safetensors"):
        assert filecmp.cmp(first / name, same / name, shallow=False)

    coordinator(*FORK, "--set", f"output_dir={slower}", "--set", "training.learning_rate=2e-4")
    comparison = inspect(first, slower, "--html", "both.html")
    assert comparison["keys"] == {
        "resume_from": [None, str(first / "checkpoints/step-2")],
        "training.learning_rate": [2e-3, 2e-4],
    }
    fast_loss, slow_loss = comparison["results"]["eval/test/loss"]
    assert fast_loss == after["loss"] < slow_loss < halfway["loss"]

    page = Page(folder, "both.html")
    cells = page.values("text", tag="td")
    assert cells[cells.index("training.learning_rate") :][1:3] == ["0.002", "0.0002"]
    points = points_by_curve(page)
    whole, forked = points["loss"]
    assert len(whole) == STEPS and forked == whole[2:], "the fork's curve begins where it left"
    assert [len(line) for line in points["eval/test/loss"]] == [3, 2]
