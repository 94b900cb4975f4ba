"""Writes tests/fixtures/jobs: data files, PEFT adapters, and jobs with the oracle's results.

A file in cases/ holds a run.json, the lines expected in metrics.jsonl and samples.jsonl, and a
sketch of how far each tensor moves. tests/jobs/oracle.c compares a real job with it. With names
of models as arguments, only their adapters and cases are written.
"""

import itertools
import json
import random
import shutil
import sys

import torch
import transformers
from engine import FIXTURES, CloseCall, Job, random_bits
from models import ARCHITECTURES, VARIANTS, WRAPPERS
from peft import LoraConfig, get_peft_model

FOLDER = FIXTURES / "jobs"
SKETCH_SIZE = 8
WORDS = "the a baton runner passes waits on track relay water sings later 42 café won".split()


def write_data():
    choose = random.Random(0)

    def words(count):
        return "".join(" " + choose.choice(WORDS) for _ in range(count))

    shared = "Story:" + words(20)  # over 70 tokens
    prompts = [shared + ":", "Hi:", shared + " and then:", "Say" + words(3) + ":"]
    prompts += ["Say" + words(choose.randint(1, 6)) + ":" for _ in range(8)]
    lengths = [16, 1, 14] + [choose.randint(1, 8) for _ in range(9)]
    answers = [dict(prompt=p, completion=words(n)) for p, n in zip(prompts, lengths, strict=True)]
    pairs = [dict(prompt=r["prompt"], chosen=r["completion"], rejected=words(2)) for r in answers]
    files = {
        "prompts": [dict(prompt=prompt) for prompt in prompts],
        "answers": answers,
        "pairs": pairs,
        "texts": [dict(text=row["prompt"] + row["completion"]) for row in answers[:4]],
        "pretrain": [dict(text="Once" + words(9))],
    }
    for name, rows in files.items():
        (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_adapter(architecture):
    """Adapts every linear layer, with B at random too: at zero, A would have no gradient."""
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "models" / architecture)
    kinds = (torch.nn.Linear, transformers.Conv1D)
    paths = [name.split(".") for name, each in base.named_modules() if isinstance(each, kinds)]
    targets = sorted({path[-1] for path in paths if any(part.isdigit() for part in path)})
    targets = [name for name in targets if name != "shared_expert_gate"]  # a row of the router
    experts = {name.split(".", 3)[3] for name, _ in base.named_parameters() if ".experts." in name}
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=8,
        lora_alpha=4,
        target_modules=targets,
        target_parameters=sorted(experts) or None,
        init_lora_weights=False,
        fan_in_fan_out=architecture == "gpt2",
    )
    model = get_peft_model(base, config).to(torch.bfloat16)
    config.base_model_name_or_path, config.target_modules = f"models/{architecture}", targets
    folder = FOLDER / "adapters" / architecture
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()


def merged(*layers):
    result = {}
    for key, value in (item for layer in layers for item in layer.items()):
        result[key] = merged(result.get(key, {}), value) if isinstance(value, dict) else value
    return result


def descent(step_size, **training):
    """With eps this large AdamW is gradient descent with momentum: step 1 is w - step_size * g."""
    return dict(training=dict(learning_rate=1e9 * step_size, eps=1e9, max_grad_norm=0) | training)


def job(task, architecture, *overrides, lora=False):
    model, reward_model = f"models/{architecture}", f"models/{architecture}-reward"
    file = dict(score="answers", sft="answers", reward="pairs", dpo="pairs").get(task, "prompts")
    config = dict(task=task, model=dict(path=model), data=dict(train=f"data/{file}.jsonl"))
    if lora:
        config["model"]["adapter"] = f"data/adapters/{architecture}"
    if task == "reward":
        config["model"]["path"] = reward_model
    if task not in ("sft", "reward", "dpo", "distill"):
        config["rewards"] = [dict(model=reward_model)]
    if file == "prompts":
        config["data"]["max_prompt_tokens"] = 96
        config["generation"] = dict(max_new_tokens=10)
    else:
        config["data"]["max_tokens"] = 160
    if task in ("score", "generate"):
        config["data"]["limit"] = 4
        return merged(config, *overrides)
    config["data"]["shuffle"] = False
    config |= descent(1, steps=1, batch_size=4) | dict(checkpoint=dict(every=0))
    if file == "prompts":
        config["generation"]["samples_per_prompt"] = 2 if task == "ppo" else 3
        config["log"] = dict(samples="all")
    config = merged(config, *overrides)
    if task == "ppo":
        rate = config["training"]["learning_rate"]
        config["critic"] = dict(path=reward_model, learning_rate=rate) | config.get("critic", {})
    return config


def algorithm(**keys):
    return dict(algorithm=keys)


def generation(**keys):
    return dict(generation=keys)


def cases():
    """Yields each case's name, its run.json, and the clamps that must change a number in it."""
    greedy = generation(temperature=0, max_new_tokens=16, ignore_eos=True)
    for name in ARCHITECTURES:
        yield f"score-{name}", job("score", name)
        yield f"greedy-{name}", job("generate", name, greedy)
        for task in ("sft", "reward", "ppo"):
            yield f"{task}-{name}", job(task, name)
        yield f"lora-{name}", job("sft", name, lora=True)
    for name in WRAPPERS | VARIANTS:
        yield f"score-{name}", job("score", name, dict(rewards=[dict(model="models/qwen2-reward")]))

    texts = dict(data=dict(train="data/texts.jsonl"))
    yield "score-text", job("score", "opt", texts)
    yield "sft-text", job("sft", "gpt2", texts)
    for name, keys in dict(
        temperature=dict(temperature=0.7),
        top_k=dict(top_k=5),
        top_p=dict(top_p=0.6),
        top_k_then_top_p=dict(temperature=1.3, top_k=20, top_p=0.8),
        min_p=dict(temperature=1.3, top_p=0.9, min_p=0.1),
    ).items():
        yield f"sample-{name}", job("generate", "llama", generation(samples_per_prompt=2, **keys))

    other = dict(reference="models/mistral")
    yield "dpo", job("dpo", "llama", other)
    yield "dpo-steps", job("dpo", "gpt2", descent(0.02, steps=3))
    yield "dpo-smoothing", job("dpo", "llama", other, algorithm(beta=0.3, label_smoothing=0.2))
    yield "dpo-lora", job("dpo", "qwen2", dict(reference="models/qwen2"), lora=True)
    yield "ipo", job("dpo", "llama", other, algorithm(loss="ipo", beta=0.5))
    yield "apo-zero-sft", job("dpo", "llama", other, algorithm(loss="apo_zero", sft_coef=0.3))

    for task in ("grpo", "dr_grpo", "rloo", "reinforce++"):
        yield task, job(task, "llama", other if task in ("rloo", "reinforce++") else {})
    clips = "clip_low", "clip_high"
    reuse = descent(0.1, minibatches=2, passes=2)
    yield "dapo", job("dapo", "qwen3", descent(0.1, passes=2)), *clips
    yield "gspo", job("gspo", "qwen3", descent(0.02)), *clips
    yield "ppo-passes", job("ppo", "llama", other, reuse), *clips, "value_clip"
    yield "uneven-minibatches", job("grpo", "gpt2", descent(0.05, batch_size=5, minibatches=3))
    yield "dual-clip", job("grpo", "llama", reuse, algorithm(dual_clip=1.1)), "dual_clip"
    cispo = algorithm(loss="cispo", clip_low=0.1, clip_high=0.2)
    yield "cispo", job("grpo", "llama", reuse, cispo), *clips
    dppo = algorithm(loss="dppo", clip_low=0.002, clip_high=0.003, dual_clip=1.1)
    yield "dppo", job("grpo", "llama", reuse, dppo), *clips, "dual_clip"
    teacher = dict(teacher="models/opt-350m")
    yield "distill", job("distill", "llama", teacher, generation(temperature=0.8))
    yield "teacher-grpo", job("grpo", "llama", teacher, algorithm(teacher_coef=0.3))
    yield "teacher-ppo", job("ppo", "llama", teacher, other, algorithm(teacher_coef=0.3))
    yield "kl-in-loss", job("grpo", "llama", other, algorithm(kl_coef=0.02))
    yield "entropy", job("grpo", "bloom", algorithm(entropy_coef=0.5), generation(temperature=0.8))
    yield "temperature", job("ppo", "llama", other, generation(temperature=0.6))
    yield "mask-truncated", job("grpo", "qwen2", algorithm(mask_truncated=True)), "mask_truncated"
    yield "overlong", job("grpo", "qwen2", algorithm(overlong_tokens=4))
    yield "discount", job("reinforce++", "llama", other, algorithm(gamma=0.9, kl_coef=0.2))
    gae = algorithm(gamma=0.9, whiten=False, kl_coef=0.1, reward_clip=0.5, **{"lambda": 0.8})
    yield "gae", job("ppo", "llama", other, gae), "reward_clip"
    judges = [
        dict(model="models/gpt2-reward", name=n, weight=w) for n, w in (("a", 2), ("b", -0.5))
    ]
    yield "reward-weights", job("dr_grpo", "gpt2", dict(rewards=judges))
    mix = dict(data=dict(pretrain="data/pretrain.jsonl")) | algorithm(pretrain_coef=0.7)
    yield "pretrain", job("ppo", "opt", mix)
    warmup = dict(critic=dict(warmup_steps=2))
    yield "critic-warmup", job("ppo", "llama", descent(0.05, steps=3), warmup)

    # An eps near the gradients' size tests both terms of the divisor, and magnifies no noise.
    adamw = dict(steps=6, batch_size=2, learning_rate=0.01, eps=1e-3, max_grad_norm=1)
    adamw |= dict(weight_decay=0.5, warmup_steps=2)
    yield "adamw-constant", job("sft", "qwen3", dict(training=adamw | dict(ema=0.6)))
    yield "adamw-linear", job("sft", "gpt2", dict(training=adamw | dict(schedule="linear")))
    cosine = adamw | dict(schedule="cosine", betas=[0.8, 0.99], max_grad_norm=4)
    yield "adamw-cosine", job("sft", "qwen2", dict(training=cosine))
    yield "adamw-ppo", job("ppo", "bloom", dict(training=adamw | dict(steps=3, schedule="linear")))

    # What tests/jobs/placement_test.c spreads over ranks.
    steps = descent(0.05, steps=3)
    yield "steps-sft", job("sft", "opt-350m", steps)
    yield "steps-reward", job("reward", "bloom", steps)
    yield "steps-ppo", job("ppo", "qwen2", steps)
    yield "steps-lora-sft", job("sft", "gpt2", descent(0.2, steps=3), lora=True)
    base = dict(reference="models/llama")
    yield "steps-lora-ppo", job("ppo", "llama", base, steps, lora=True)
    yield "steps-lora-distill", job("distill", "llama", teacher, steps, lora=True)


def sketch(tensor):
    """Adds each element, with a random sign, to one of a few sums. The squared distance between
    two sketches is an unbiased estimate of that between the tensors."""
    sums = [0.0] * SKETCH_SIZE
    for index, value in enumerate(tensor.flatten().tolist()):
        bits = random_bits(0, index)
        sums[bits % SKETCH_SIZE] += -value if bits >> 63 else value
    return sums


def run_with_clear_seed(config, limits):
    for seed in itertools.count(1):
        assert seed < 100, f"no seed suits {config}"
        try:
            result = Job(config | dict(seed=seed)).run()
        except CloseCall:
            continue
        if all(result.limits[limit] for limit in limits):
            return result


def compact(value):
    rounded = json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.7g}"))
    return json.dumps(rounded, separators=(",", ":"))


def write_case(name, result):
    tensors = []
    for folder, (model, weights) in result.outputs.items():
        for tensor, start in model.start.items():
            change = start - weights[tensor]
            where = dict(start=model.origin, end=folder, name=tensor)
            tensors.append(where | dict(norm=change.norm().item(), sketch=sketch(change)))
    lists = dict(metrics=result.metrics, samples=result.samples, tensors=tensors)
    parts = [f'"config": {json.dumps(result.config)}']
    parts += [f'"{k}": [\n' + ",\n".join(map(compact, rows)) + "]" for k, rows in lists.items()]
    (FOLDER / "cases" / f"{name}.json").write_text("{" + ",\n".join(parts) + "}\n")


def main():
    transformers.logging.disable_progress_bar()
    only = sys.argv[1:]
    if not only:
        shutil.rmtree(FOLDER, ignore_errors=True)
        (FOLDER / "cases").mkdir(parents=True)
        write_data()
    for architecture in ARCHITECTURES:
        if not only or architecture in only:
            write_adapter(architecture)
    for name, config, *limits in cases():
        if not only or name.partition("-")[2] in only:
            write_case(name, run_with_clear_seed(config, limits))


if __name__ == "__main__":
    main()
