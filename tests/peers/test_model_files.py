"""Whatever transformers and peft take from a folder, Baton takes too, and exports."""

import dataclasses
import json
import shutil

import pytest
import torch
from baton import SOURCE, read_lines, run
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl import RewardConfig, RewardTrainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MODELS = SOURCE / "tests/fixtures/models"
DATA = SOURCE / "tests/fixtures/jobs"
TRAINING = dict(steps=2, batch_size=4, learning_rate=0.01)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUESTION = [dict(role="user", content="How many?")]
ANSWER = [dict(role="assistant", content="Nine.")]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return dict(train=path)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def warnings_of(output):
    return "\n".join(json.dumps(e) for e in read_lines(output / "events.jsonl"))


def load(folder, vocabulary=None, kind=AutoModelForCausalLM):
    model = kind.from_pretrained(folder, dtype=torch.float32)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model.eval()


def chat_tokenizer(folder, **roles):
    """The fixtures' embeddings have two spare rows, which these tokens take."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_special_tokens(roles)
    tokenizer.chat_template = CHATML
    return tokenizer


def make_adapter(folder, base, vocabulary=None, kind=AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    task = "CAUSAL_LM" if kind is AutoModelForCausalLM else "SEQ_CLS"
    config = LoraConfig(r=4, task_type=task, **options)
    model = get_peft_model(load(base, vocabulary, kind), config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def assert_samples_as(output, model, expected):
    """Baton's log-probs of its own samples are those of the expected model."""
    data = write_rows(output.with_suffix(".jsonl"), [dict(prompt_ids=[3, 5, 7, 270, 40])])
    generation = dict(max_new_tokens=6, samples_per_prompt=2, ignore_eos=True)
    run(output, task="generate", model=model, data=data, generation=generation)
    for sample in read_lines(output / "samples.jsonl"):
        ids = torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])
        logprobs = (
            expected(input_ids=ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        )
        assert sample["logprobs"] == pytest.approx(logprobs[-6:, 0].tolist(), abs=1e-4)


def assert_same_logits(one, other):
    ids = torch.tensor([[3, 5, 7, 270, 40, 41]])
    torch.testing.assert_close(
        one(input_ids=ids).logits, other(input_ids=ids).logits, rtol=0, atol=1e-4
    )


def sft(output, model, **keys):
    keys = dict(data=dict(train=DATA / "answers.jsonl"), training=TRAINING) | keys
    return run(output, task="sft", model=model, **keys)


# qwen2, gpt2 and opt have tied embeddings, and llama does not.
@pytest.mark.parametrize(
    ("name", "vocabulary", "options"),
    [
        ("qwen2", None, dict(modules_to_save=["embed_tokens"])),
        ("qwen2", None, dict(modules_to_save=["lm_head"])),
        ("qwen2", None, dict(modules_to_save=["lm_head"], ensure_weight_tying=True)),
        ("qwen2", None, dict(modules_to_save=["k_proj", "norm"])),
        ("qwen2", None, dict(trainable_token_indices=[3, 5])),
        ("qwen2", None, dict(trainable_token_indices=dict(embed_tokens=[3, 5], lm_head=[7]))),
        ("qwen2", None, dict(trainable_token_indices=dict(lm_head=[7]))),
        ("qwen2", 340, {}),
        ("qwen2", 340, dict(modules_to_save=["embed_tokens"])),
        ("qwen2", 340, dict(trainable_token_indices=[3, 339])),
        ("llama", None, dict(trainable_token_indices=[3, 5])),
        ("llama", 340, dict(modules_to_save=["embed_tokens", "lm_head"])),
        ("gpt2", None, dict(modules_to_save=["wpe", "c_fc", "ln_f"])),
        ("opt", None, dict(modules_to_save=["final_layer_norm"])),
    ],
)
def test_an_adapters_own_modules_load_train_on_and_export(tmp_path, name, vocabulary, options):
    base = MODELS / name
    adapter = make_adapter(tmp_path / "adapter", base, vocabulary, **options)
    model = dict(path=base, adapter=adapter)
    before = PeftModel.from_pretrained(load(base, vocabulary), adapter)
    assert_samples_as(tmp_path / "before", model, before)

    output = sft(tmp_path / "sft", model, ranks_per_node=2, sharding=dict(stage=3))
    assert "only its LoRA matrices" in warnings_of(output)
    after = PeftModel.from_pretrained(load(base, vocabulary), output / "final-adapter")
    assert_same_logits(after, load(output / "final"))
    assert_samples_as(tmp_path / "again", dict(path=base, adapter=output / "final-adapter"), after)
    assert_samples_as(tmp_path / "checkpoint", output / "checkpoints/step-2", after)


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [([3, 271], "item 2 of trainable_token_indices"), ([3], "a row of 32 for each")],
)
def test_token_rows_that_do_not_fit_are_refused(tmp_path, tokens, cause):
    adapter = make_adapter(tmp_path / "adapter", MODELS / "qwen2", trainable_token_indices=[3, 5])
    edit_json(adapter / "adapter_config.json", trainable_token_indices=tokens)
    with pytest.raises(AssertionError, match=cause):
        sft(tmp_path / "sft", dict(path=MODELS / "qwen2", adapter=adapter))


def test_a_reference_without_the_adapter_has_the_bases_own_modules(tmp_path):
    base = MODELS / "qwen2"
    adapter = make_adapter(tmp_path / "adapter", base, modules_to_save=["embed_tokens"])
    copy = shutil.copytree(base, tmp_path / "copy")

    def first_loss(name, **keys):
        model, data = dict(path=base, adapter=adapter), dict(train=DATA / "pairs.jsonl")
        output = run(tmp_path / name, task="dpo", model=model, data=data, training=TRAINING, **keys)
        return read_lines(output / "metrics.jsonl")[0]["loss"]

    assert first_loss("own") == pytest.approx(0.693147, abs=1e-5)
    assert first_loss("shared", reference=base) == first_loss("apart", reference=copy)


def test_the_default_critic_reads_an_adapters_new_tokens(tmp_path):
    base = MODELS / "qwen2"
    adapter = make_adapter(tmp_path / "adapter", base, 340)
    output = run(
        tmp_path / "ppo",
        task="ppo",
        model=dict(path=base, adapter=adapter),
        data=write_rows(tmp_path / "rows.jsonl", [dict(prompt_ids=[339, 40])] * 4),
        rewards=[dict(builtin="length")],
        generation=dict(max_new_tokens=4),
        training=TRAINING,
    )
    critic = load(output / "final-critic", kind=AutoModelForSequenceClassification)
    assert critic.get_input_embeddings().num_embeddings == 340


def test_a_reward_adapter_keeps_its_embeddings(tmp_path):
    base, kind = MODELS / "qwen2-reward", AutoModelForSequenceClassification
    adapter = make_adapter(tmp_path / "adapter", base, kind=kind, modules_to_save=["embed_tokens"])
    output = run(tmp_path / "export", task="export", model=dict(path=base, adapter=adapter))
    expected = PeftModel.from_pretrained(load(base, kind=kind), adapter)
    assert_same_logits(expected, load(output / "final", kind=kind))
    exported = PeftModel.from_pretrained(load(base, kind=kind), output / "final-adapter")
    assert_same_logits(expected, exported)


def test_every_option_of_an_adapter_has_been_considered():
    source = "".join(path.read_text() for path in (SOURCE / "common/weights").glob("*.c"))
    told_by_the_tensors = {"exclude_modules", "ensure_weight_tying"}
    of_a_refused_option = {"layers_pattern", "megatron_core", "qalora_group_size"}
    of_training_alone = {"velora_config", "runtime_config"} | {
        f"{start}_config" for start in ("loftq", "eva", "corda", "astra", "lora_ga")
    }
    labels = {"auto_mapping", "peft_version", "revision"}
    others = {field.name for field in dataclasses.fields(LoraConfig)} - (
        told_by_the_tensors | of_a_refused_option | of_training_alone | labels
    )
    assert {name for name in others if f'"{name}"' not in source} == set()


@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_stored_head_is_tied_only_if_it_equals_the_embeddings(tmp_path, noise):
    folder = shutil.copytree(MODELS / "qwen2", tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-5:] += noise
    save_file(tensors, folder / "model.safetensors", dict(format="pt"))
    assert_samples_as(tmp_path / "before", folder, load(folder))

    output = sft(tmp_path / "sft", folder)
    after = load(output / "final")
    assert after.config.tie_word_embeddings == (not noise)
    assert_samples_as(tmp_path / "after", output / "checkpoints/step-2", after)


def test_an_adapters_tokenizer_is_used_and_exported(tmp_path):
    base = MODELS / "llama"
    adapter = make_adapter(tmp_path / "adapter", base)
    tokenizer = chat_tokenizer(base, eos_token="<|im_end|>")
    tokenizer.save_pretrained(adapter)
    run(
        tmp_path / "all",
        model=dict(path=base, adapter=adapter),
        data=write_rows(tmp_path / "rows.jsonl", [dict(prompt=QUESTION, completion=ANSWER)]),
        pipeline=[
            dict(name="sft", task="sft", training=TRAINING),
            dict(
                name="generate",
                task="generate",
                model=dict(path=base, adapter="@sft/final-adapter"),
                generation=dict(max_new_tokens=2),
            ),
        ],
    )
    expected = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True).input_ids
    assert read_lines(tmp_path / "all/generate/samples.jsonl")[0]["prompt_ids"] == expected
    for name in ("final", "final-adapter"):
        exported = AutoTokenizer.from_pretrained(tmp_path / "all/sft" / name)
        assert (exported.chat_template, exported.eos_token) == (CHATML, "<|im_end|>")


def test_chat_training_makes_a_base_model_stop_at_the_end_of_its_turn(tmp_path):
    base = shutil.copytree(MODELS / "llama", tmp_path / "base")
    tokenizer = chat_tokenizer(base)
    tokenizer.save_pretrained(base)
    data = write_rows(tmp_path / "rows.jsonl", [dict(messages=QUESTION + ANSWER)])
    output = sft(tmp_path / "chat", base, data=data, training=dict(steps=60, learning_rate=0.01))
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    ids = load(output / "final").generate(**prompt, do_sample=False, max_new_tokens=20)
    assert tokenizer.decode(ids[0, prompt.input_ids.shape[1] :]) == "Nine.<|im_end|>"

    data = write_rows(tmp_path / "texts.jsonl", [dict(text="Nine.")])
    output = sft(tmp_path / "text", base, data=data)
    assert load(output / "final").generation_config.eos_token_id == tokenizer.eos_token_id


def score(output, model, rows):
    data = write_rows(output.with_suffix(".jsonl"), rows)
    run(output, task="score", rewards=[dict(model=model)], data=data)
    return [sample["reward"] for sample in read_lines(output / "samples.jsonl")]


@pytest.mark.parametrize(
    ("template", "roles"),
    [
        (CHATML, dict(eos_token="<|im_end|>", pad_token="<|end|>")),
        (CHATML, dict(pad_token="<|im_start|>")),
        (CHATML.replace("<|im_end|>\n", "<|im_end|>"), dict(eos_token="<|im_end|>")),
    ],
    ids=["a new line is last", "the end token is another", "the end token pads"],
)
def test_a_reward_model_is_read_where_trl_trains_it(tmp_path, template, roles):
    folder = tmp_path / "model"
    tokenizer = chat_tokenizer(MODELS / "llama-reward", **roles)
    tokenizer.chat_template = template
    trainer = RewardTrainer(
        load(MODELS / "llama-reward", kind=AutoModelForSequenceClassification),
        RewardConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to=[]),
        train_dataset=Dataset.from_list([dict(prompt=QUESTION, chosen=ANSWER, rejected=ANSWER)]),
        processing_class=tokenizer,
    )
    trainer.save_model(folder)
    ids = torch.tensor([trainer.train_dataset[0]["chosen_ids"]])
    expected = trainer.model.eval()(input_ids=ids).logits.item()

    rows = [dict(prompt=QUESTION, completion=ANSWER)]
    told = score(tmp_path / "told", dict(path=folder, score_at="last_token"), rows)
    assert told == pytest.approx([expected], abs=1e-4)
    assert score(tmp_path / "untold", folder, rows) != pytest.approx([expected], abs=1e-2)
    assert "score_at" in warnings_of(tmp_path / "untold")
    assert "score_at" not in warnings_of(tmp_path / "told")

    (folder / "reward_config.json").write_text('{"score_at": "last_token"}')
    exported = run(tmp_path / "export", task="export", model=folder) / "final"
    assert score(tmp_path / "recorded", exported, rows) == told


def test_a_reward_model_that_baton_trains_records_its_end_token(tmp_path):
    base = shutil.copytree(MODELS / "llama", tmp_path / "base")
    chat_tokenizer(base, eos_token="<|im_end|>").save_pretrained(base)
    model, data = dict(path=base, lora=dict(rank=2)), dict(train=DATA / "pairs.jsonl", chat=True)
    output = run(tmp_path / "reward", task="reward", model=model, data=data, training=TRAINING)
    rows = [dict(prompt=QUESTION, completion=ANSWER)]
    expected = score(tmp_path / "told", dict(path=output / "final", score_at="end_token"), rows)
    for name, model in dict(
        merged=output / "final", adapter=dict(path=base, adapter=output / "final-adapter")
    ).items():
        assert score(tmp_path / name, model, rows) == pytest.approx(expected, abs=1e-4)
        assert "score_at" not in warnings_of(tmp_path / name)


def test_generation_settings_that_are_not_followed_are_named(tmp_path):
    folder = shutil.copytree(MODELS / "llama", tmp_path / "model")
    settings = dict(temperature=0.7, top_k=20, top_p=1.0, suppress_tokens=[4])
    edit_json(folder / "generation_config.json", **settings)
    output = run(
        tmp_path / "generate",
        task="generate",
        model=folder,
        data=dict(train=DATA / "prompts.jsonl", limit=1),
        generation=dict(max_new_tokens=1, temperature=1),
    )
    assert "sets top_k, suppress_tokens, which" in warnings_of(output)
