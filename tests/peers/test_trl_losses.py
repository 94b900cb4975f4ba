"""GRPO, DPO and distillation give the losses and gradients of TRL's trainers, on the same samples.

With an eps this large, AdamW is gradient descent in both programs, so the change in the weights is
the gradient; after a second update, a sum of the two gradients.
"""

import inspect
import json
import shutil
from collections import defaultdict
from types import SimpleNamespace

import pytest
from baton import SOURCE, read_lines, run

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")
trl = pytest.importorskip("trl")

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")

MODEL = SOURCE / "tests" / "fixtures" / "models" / "llama"
TOLERANCE = 1e-4
EPS = 1e9
GROUP = 4
NEW_TOKENS = 24
PROMPTS = ["Hi:", "Say how the runner passes the baton:", "The relay on the track", "Water"]
PAIRS = [
    dict(prompt="Hi:", chosen=" the runner waits on the track", rejected=" no"),
    dict(prompt="Say who won the relay:", chosen=" we did", rejected=" the water sings later"),
    dict(prompt="Pass the baton", chosen=" to the next runner", rejected=" to the café"),
]


def vowels(completions, **_):
    return [sum(map(text.count, "aeiou")) - len(text) / 10 for text in completions]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def weights(model):
    return torch.cat([tensor.detach().flatten() for tensor in model.parameters()]).double()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A model near the policy. Against the policy itself, KL and the margins would be zero."""
    folder = shutil.copytree(MODEL, tmp_path_factory.mktemp("models") / "reference")
    torch.manual_seed(0)
    model = load(MODEL).requires_grad_(False)
    for tensor in model.parameters():
        tensor += 0.1 * tensor.std() * torch.randn_like(tensor)
    model.save_pretrained(folder)
    return folder


def run_baton(folder, rows, step_size, passes=1, **config):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    training = dict(steps=1, batch_size=len(rows), passes=passes, minibatches=1)
    training |= dict(learning_rate=EPS * step_size, eps=EPS, max_grad_norm=0)
    data = dict(train="rows.jsonl", shuffle=False, chat=False)
    common = dict(model=MODEL, data=data, training=training, checkpoint=dict(every=0))
    return run(folder / "baton", **common, **config)


def trl_arguments(folder, step_size):
    return dict(
        output_dir=folder / "trl",
        use_cpu=True,
        bf16=False,
        learning_rate=EPS * step_size,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        adam_epsilon=EPS,
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )


def assert_same_training(output, trainer):
    """Baton's line for a step has the mean over its updates. TRL logs each one."""
    trainer.train()
    (metrics,) = read_lines(output / "metrics.jsonl")
    updates = [line for line in trainer.state.log_history if "loss" in line]
    loss = sum(line["loss"] for line in updates) / len(updates)
    assert metrics["loss"] == pytest.approx(loss, rel=TOLERANCE, abs=1e-6)

    start = weights(load(MODEL))
    ours, theirs = start - weights(load(output / "final")), start - weights(trainer.model)
    assert (ours - theirs).norm() < TOLERANCE * theirs.norm()
    return metrics


# Baton's task and `algorithm`, and the same in GRPOConfig. A second pass makes the clips act.
POLICY_CASES = {
    "grpo": ("grpo", {}, {}),
    "temperature": ("grpo", {}, dict(temperature=0.7)),
    "clips": ("grpo", dict(clip_high=0.28), dict(epsilon_high=0.28, num_iterations=2)),
    "dual-clip": ("grpo", dict(dual_clip=1.3), dict(delta=1.3, num_iterations=2)),
    "cispo": ("grpo", dict(loss="cispo"), dict(loss_type="cispo")),
    "cispo-capped": (
        "grpo",
        dict(loss="cispo", clip_high=0.1),
        dict(loss_type="cispo", epsilon_high=1.1, num_iterations=2),
    ),
    "cispo-sequence": (
        "gspo",
        dict(loss="cispo", clip_high=0.01, average="token"),
        dict(
            loss_type="cispo",
            importance_sampling_level="sequence",
            epsilon_high=1.01,
            num_iterations=2,
        ),
    ),
    "kl": ("grpo", dict(kl_coef=0.5), dict(beta=0.5, use_bias_correction_kl=False)),
    "entropy": ("grpo", dict(entropy_coef=0.3), dict(entropy_coef=0.3)),
    "sequence-average": ("grpo", dict(average="sequence"), dict(loss_type="grpo")),
    "sequence-sum": ("grpo", dict(average="sequence_sum"), dict(loss_type="luspo")),
    "mask-truncated": ("grpo", dict(mask_truncated=True), dict(mask_truncated_completions=True)),
    "dr_grpo": ("dr_grpo", {}, dict(loss_type="dr_grpo", scale_rewards="none")),
    "gspo": (
        "gspo",
        {},
        dict(
            loss_type="grpo",
            importance_sampling_level="sequence",
            epsilon=3e-4,
            epsilon_high=4e-4,
            num_iterations=2,
        ),
    ),
}


def compare_policy_loss(tmp_path, reference, task, algorithm, settings, trainer_class):
    passes = settings.get("num_iterations", 1)
    step_size = 1 if passes == 1 else 0.1
    config = trl.GRPOConfig(
        **trl_arguments(tmp_path, step_size),
        max_steps=passes,
        num_generations=GROUP,
        per_device_train_batch_size=GROUP * len(PROMPTS),
        max_completion_length=NEW_TOKENS,
        shuffle_dataset=False,
        **settings,
    )
    (tmp_path / "reward.py").write_text(inspect.getsource(vowels))
    rows = [dict(prompt=prompt) for prompt in PROMPTS]
    output = run_baton(
        tmp_path,
        rows,
        step_size,
        passes,
        task=task,
        reference=reference,
        algorithm=algorithm,
        rewards=[dict(python="reward.py:vowels")],
        generation=dict(
            samples_per_prompt=GROUP, max_new_tokens=NEW_TOKENS, temperature=config.temperature
        ),
        log=dict(samples="all"),
    )
    samples = read_lines(output / "samples.jsonl")
    assert len({len(sample["completion_ids"]) for sample in samples}) > 1

    def replay(prompts, _trainer):
        assert prompts == [PROMPTS[sample["row"]] for sample in samples]
        keys = "prompt_ids", "completion_ids", "logprobs"
        return {key: [sample[key] for sample in samples] for key in keys}

    dataset = datasets.Dataset.from_list(rows)
    trainer = trainer_class(load(MODEL), vowels, config, dataset, rollout_func=replay)
    if config.beta:
        trainer.ref_model.load_state_dict(load(reference).state_dict())
    metrics = assert_same_training(output, trainer)
    assert (metrics["clip_fraction"] > 0) == (passes > 1)


@pytest.mark.parametrize(("task", "algorithm", "settings"), POLICY_CASES.values(), ids=POLICY_CASES)
def test_policy_loss(tmp_path, reference, task, algorithm, settings):
    compare_policy_loss(tmp_path, reference, task, algorithm, settings, trl.GRPOTrainer)


@pytest.mark.parametrize("cap", [20, 1.1])
def test_dppo_is_verls(tmp_path, reference, cap):
    """TRL has no DPPO, so its trainer is given verl's loss."""
    verl = pytest.importorskip("verl.trainer.ppo.core_algos")
    limits = dict(clip_ratio=0, clip_ratio_low=0.002, clip_ratio_high=0.003, clip_ratio_c=cap)
    actor = SimpleNamespace(**limits, get=limits.get, global_batch_info={})

    class Trainer(trl.GRPOTrainer):
        def _compute_loss(self, model, inputs):
            mask = inputs["completion_mask"]
            ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
            seen = torch.cat([inputs["prompt_mask"], mask], dim=1)
            logprobs, *_ = self._get_per_token_logps_and_entropies(model, ids, seen, mask.size(1))
            old, advantages = inputs["old_per_token_logps"], inputs["advantages"][:, None]
            return verl.compute_policy_loss_dppo_tv(old, logprobs, advantages, mask, config=actor)[
                0
            ]

    algorithm = dict(loss="dppo", clip_low=0.002, clip_high=0.003, dual_clip=cap)
    compare_policy_loss(tmp_path, reference, "grpo", algorithm, dict(num_iterations=2), Trainer)


DPO_CASES = {
    "sigmoid": ({}, {}),
    "beta": (dict(beta=0.5), dict(beta=0.5)),
    "ipo": (dict(loss="ipo", beta=0.5), dict(loss_type=["ipo"], beta=0.5)),
    "apo_zero": (dict(loss="apo_zero"), dict(loss_type=["apo_zero"])),
    "sft": (dict(sft_coef=0.7), dict(loss_type=["sigmoid", "sft"], loss_weights=[1, 0.7])),
}
DPO_METRICS = {
    "accuracy": "rewards/accuracies",
    "margin": "rewards/margins",
    "chosen_logprob": "logps/chosen",
    "rejected_logprob": "logps/rejected",
}


@pytest.mark.parametrize(("algorithm", "settings"), DPO_CASES.values(), ids=DPO_CASES)
def test_dpo_loss(tmp_path, reference, algorithm, settings):
    output = run_baton(tmp_path, PAIRS, 1, task="dpo", reference=reference, algorithm=algorithm)
    config = trl.DPOConfig(
        **trl_arguments(tmp_path, 1),
        max_steps=1,
        per_device_train_batch_size=len(PAIRS),
        **settings,
    )
    dataset = datasets.Dataset.from_list(PAIRS)
    trainer = trl.DPOTrainer(load(MODEL), load(reference), config, train_dataset=dataset)
    metrics = assert_same_training(output, trainer)
    for ours, theirs in DPO_METRICS.items():
        assert metrics[ours] == pytest.approx(trainer.state.log_history[0][theirs], rel=TOLERANCE)


def test_held_out_dpo_is_measured_as_a_step_is(tmp_path, reference):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))
    config = dict(task="dpo", model=MODEL, reference=reference, algorithm=dict(sft_coef=0.7))
    output = run(tmp_path / "out", data=dict(train=rows, eval=rows, chat=False), **config)
    (step,), (before, _) = (read_lines(output / f"{kind}.jsonl") for kind in ("metrics", "eval"))
    for key in ("loss", *DPO_METRICS):
        assert before[key] == pytest.approx(step[key], rel=1e-6)


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
def test_distillation_gradient(tmp_path, reference):
    """TRL's loss on sampled tokens is IW-OPD's, which with a gamma of 0 weighs them all alike."""
    from trl.experimental.iw_opd import IWOPDTrainer

    generation = dict(samples_per_prompt=GROUP, max_new_tokens=NEW_TOKENS, temperature=0.7)
    config = dict(task="distill", teacher=reference, generation=generation, log=dict(samples="all"))
    output = run_baton(tmp_path, [dict(prompt=prompt) for prompt in PROMPTS], 1, **config)
    samples = read_lines(output / "samples.jsonl")

    def logits(model):
        ids = [torch.tensor([s["prompt_ids"] + s["completion_ids"]]) for s in samples]
        rows = [
            model(i).logits[:, len(s["prompt_ids"]) - 1 : -1]
            for i, s in zip(ids, samples, strict=True)
        ]
        return torch.cat(rows, dim=1)

    student = load(MODEL)
    tokens = torch.tensor([[token for sample in samples for token in sample["completion_ids"]]])
    teacher = (logits(load(reference)) / 0.7).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    logged = defaultdict(list)
    trainer = SimpleNamespace(
        model=student,
        _metrics=dict(eval=logged),
        temperature=0.7,
        iw_opd_gamma=0,
        iw_opd_epsilon=1e-8,
    )
    IWOPDTrainer._compute_iw_opd_loss(trainer, logits(student), tokens, tokens, teacher).backward()

    theirs = torch.cat([tensor.grad.flatten() for tensor in student.parameters()]).double()
    ours = weights(student) - weights(load(output / "final"))
    assert (ours - theirs).norm() < TOLERANCE * theirs.norm()
    (metrics,) = read_lines(output / "metrics.jsonl")
    assert [-metrics["teacher_kl"]] == pytest.approx(logged["iw_opd/mean_advantage"], rel=TOLERANCE)
