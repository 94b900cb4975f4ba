"""A teacher: which ones are taken, and that it works with the rest of the engine.

tests/jobs/maths_test.c and test_trl_losses.py check the gradient.
"""

import json
import os
import shutil
import signal
import subprocess
from statistics import fmean

import baton
import pytest
import torch
import transformers
from tool_model import Job, call, write, write_model

MODELS = baton.SOURCE / "tests" / "fixtures" / "models"
ROWS = [{"prompt": text} for text in ("Hi:", "The relay on the track", "Water", "Pass the baton")]
TOKENS = 269  # in the tokenizer of each of MODELS


def distill(folder, name="job", **config):
    usual = dict(task="distill", model=MODELS / "llama", teacher=MODELS / "opt", episodes=None)
    generation = dict(max_new_tokens=12, max_turns=None) | config.pop("generation", {})
    data = dict(max_prompt_tokens=32, chat=False) | config.pop("data", {})
    return Job(folder, name, ROWS, generation=generation, data=data, **usual | config)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def log_ratios(sample, teacher, temperature=1):
    """Sampler over teacher, for each trained token. An id without a row is read as 0."""
    ids = torch.tensor(sample["prompt_ids"] + sample["completion_ids"])
    known = ids < teacher.config.vocab_size
    rows = (teacher((ids * known)[None]).logits[0, :-1] / temperature).log_softmax(-1)
    theirs = rows.gather(1, (ids * known)[1:, None])[:, 0].where(known[1:], -20).tolist()
    pairs = zip(sample["logprobs"], theirs[len(sample["prompt_ids"]) - 1 :], strict=True)
    return [ours - other for ours, other in pairs if ours is not None]


def assert_teacher_kl(job, teacher):
    model = load(teacher)
    for line in job.lines("metrics"):
        samples = [sample for sample in job.lines("samples") if sample["step"] == line["step"]]
        ratios = [ratio for sample in samples for ratio in log_ratios(sample, model)]
        assert line["teacher_kl"] == pytest.approx(fmean(ratios), rel=1e-4)


def resized(name, folder, rows):
    shutil.copytree(MODELS / name, folder)
    torch.manual_seed(0)
    model = load(folder)
    model.resize_token_embeddings(rows, mean_resizing=False)
    model.save_pretrained(folder)
    return folder


def test_the_held_out_kl_falls(tmp_path):
    training = dict(steps=30, learning_rate=3e-3)
    job = distill(tmp_path, training=training, data=dict(eval="job.jsonl"))
    job.run("eval.generation.samples_per_prompt=16").assert_on_policy()
    before, after = (line["teacher_kl"] for line in job.lines("eval"))
    assert 0 < after < 0.7 * before
    assert "teacher_kl" in job.stderr


def test_a_policy_is_at_no_distance_from_itself_at_either_temperature(tmp_path):
    job = distill(tmp_path, teacher=MODELS / "llama", data=dict(eval="job.jsonl"))
    job.run("generation.temperature=0.7", "eval.generation.temperature=1.4")
    assert [line["teacher_kl"] for line in job.lines("metrics") + job.lines("eval")] == [0] * 4


@pytest.mark.parametrize(("policy_rows", "teacher_rows"), [(272, 400), (400, TOKENS)])
def test_embeddings_may_be_padded_differently(tmp_path, policy_rows, teacher_rows):
    policy = resized("llama", tmp_path / "policy", policy_rows)
    teacher = resized("qwen3", tmp_path / "teacher", teacher_rows)
    job = distill(tmp_path, model=policy, teacher=teacher).run().assert_on_policy()
    assert_teacher_kl(job, teacher)
    largest = max(token for line in job.lines("samples") for token in line["completion_ids"])
    assert (largest >= teacher_rows) == (policy_rows > teacher_rows)


@pytest.mark.parametrize("names", [("a", "b"), ("é", "ê")], ids=["letters", "parts of characters"])
def test_a_vocabulary_of_the_same_size_with_other_ids_is_refused(tmp_path, names):
    teacher = shutil.copytree(MODELS / "opt", tmp_path / "teacher")
    tokenizer = json.loads((teacher / "tokenizer.json").read_text())
    vocabulary, (one, other) = tokenizer["model"]["vocab"], names
    vocabulary[one], vocabulary[other] = vocabulary[other], vocabulary[one]
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    job = distill(tmp_path, teacher=teacher).run(status=2)
    assert f"teacher: {teacher} has another vocabulary" in job.stderr
    assert f'token {vocabulary[other]} is "{other}" there, and "{one}" in the policy' in job.stderr


def test_a_teacher_with_too_few_embeddings_is_refused(tmp_path):
    job = distill(tmp_path, teacher=resized("opt", tmp_path / "teacher", 200)).run(status=2)
    assert f"it embeds 200 tokens, and needs {TOKENS}" in job.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("teacher=null", "teacher is missing"),
        ("teacher=null task=grpo algorithm.teacher_coef=1", "teacher is missing"),
        ("task=grpo algorithm.teacher_coef=1", "rewards is missing"),
        ("algorithm.teacher_coef=0", "nothing to learn from"),
        ("algorithm.advantage=gae", "gae needs rewards"),
        ("algorithm.drop_flat_groups=true", "drop_flat_groups needs rewards"),
        ("algorithm.overlong_tokens=2", "overlong_tokens needs rewards"),
        ("algorithm.kl_coef=1 algorithm.kl_in=reward", "kl_in is reward"),
    ],
)
def test_mistakes_are_named(tmp_path, settings, message):
    job = distill(tmp_path).run(*settings.split(), status=2)
    assert message in job.stderr and not job.output.exists()


def test_the_teachers_positions_and_memory_are_planned_for(tmp_path):
    teacher = shutil.copytree(MODELS / "mistral", tmp_path / "teacher")
    config = json.loads((teacher / "config.json").read_text())
    (teacher / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 40}))
    assert "the teacher has only 40" in distill(tmp_path, teacher=teacher).run(status=2).stderr

    large = config | {"intermediate_size": 1 << 18, "num_hidden_layers": 64}
    (teacher / "config.json").write_text(json.dumps(large))
    job = distill(tmp_path, teacher=dict(path=teacher, init="random"), memory_gb=1).run(status=2)
    assert "GiB" in job.stderr and not job.output.exists()


def test_stale_samples_and_lora_resume_exactly(tmp_path):
    teacher = shutil.copytree(MODELS / "opt", tmp_path / "teacher")
    config = dict(teacher=teacher, model=dict(path=MODELS / "llama", lora=dict(rank=4)))
    config |= dict(generation=dict(max_staleness=1, samples_per_prompt=1, stop=list("aeiou")))
    config |= dict(training=dict(steps=6, batch_size=2), checkpoint=dict(every=1, keep="all"))
    whole = distill(tmp_path, "whole", **config).run().assert_on_policy()
    assert any(line["stale_fraction"] for line in whole.lines("metrics"))
    assert_teacher_kl(whole, teacher)

    resumed = distill(tmp_path, "resumed", **config)
    shutil.copytree(whole.output, resumed.output, symlinks=True)
    for path in [*resumed.output.glob("final*"), *resumed.output.glob("checkpoints/step-*[456]")]:
        shutil.rmtree(path)
    assert resumed.run().weights() == whole.weights() and "step 3/6" not in resumed.stderr
    assert "step 4/6" in resumed.stderr

    shutil.copytree(MODELS / "mistral", teacher, dirs_exist_ok=True)
    assert "teacher.path has changed" in resumed.run("training.steps=7", status=2).stderr


def test_a_sample_without_a_reward_still_learns_from_the_teacher(tmp_path):
    write(tmp_path / "some.py", "def some(completions, **_): return [None, 1, 2, 3]")
    job = distill(tmp_path, rewards=[{"python": "some.py:some"}]).run("training.steps=1")
    teacher = load(MODELS / "opt")
    for sample in job.lines("samples"):
        of_reward = [0, -1, 0, 1][sample["sample"]] / (1 + 1e-4)
        expected = of_reward - fmean(log_ratios(sample, teacher))
        assert sample["advantage"] == pytest.approx(expected, abs=1e-4)
    (line,), samples = job.lines("metrics"), job.lines("samples")
    weights = [len(sample["completion_ids"]) for sample in samples]
    assert line["loss"] == pytest.approx(-fmean([s["advantage"] for s in samples], weights))


GATED_TOOL = '''
    import os, time

    class Adder:
        def reset(self, **_): ...

        def add(self, amount: int) -> int:
            """Adds one.

            Args:
                amount: To what.
            """
            open("called", "w").close()
            while os.path.exists("closed"):
                time.sleep(0.02)
            return amount + 1
'''


def test_episodes_without_rewards_and_an_attachment(tmp_path):
    pieces = [call("add", amount=1), call("add", amount=10), "done! "]
    teacher = shutil.copytree(write_model(tmp_path / "model", pieces), tmp_path / "teacher")
    model = load(teacher).requires_grad_(False)
    model.model.norm.weight *= 0.5
    model.save_pretrained(teacher)
    write(tmp_path / "adder.py", GATED_TOOL)
    config = dict(task="distill", teacher=teacher, environment={"python": "adder.py:Adder"})
    calm = Job(tmp_path, "calm", **config).run().assert_on_policy()
    assert calm.results()
    assert_teacher_kl(calm, teacher)

    job = Job(tmp_path, "attached", **config)

    def status():
        command = [baton.BUILD / "tools" / "inspect", job.output, "--json"]
        return json.loads(subprocess.check_output(command))

    def pids():
        return {process["name"]: process["pid"] for process in status()["processes"]}

    (tmp_path / "called").unlink()
    (tmp_path / "closed").touch()
    with subprocess.Popen(job.command) as process:
        baton.until((tmp_path / "called").exists)
        with subprocess.Popen([baton.BUILD / "gend" / "gend", "--attach", job.output]):
            baton.until(lambda: pids().get("gend.1"))
            gend = pids()["gend.0"]
            os.kill(gend, signal.SIGSTOP)
            (tmp_path / "closed").unlink()
            try:  # only the attachment can have finished the episodes
                baton.until(lambda: status()["phase"] == "release")
            finally:
                os.kill(gend, signal.SIGCONT)
    assert process.returncode == 0 and job.weights() == calm.weights()
