"""A multimodal model's language model trains, and its exports load wherever the original did."""

import json
import shutil

import pytest
import torch
from baton import SOURCE, read_lines, run
from models import WRAPPERS, policy_class
from peft import (
    AutoPeftModel,
    AutoPeftModelForCausalLM,
    AutoPeftModelForSequenceClassification,
    LoraConfig,
    PeftModel,
    get_peft_model,
)
from test_export import LORA, assert_adapter_gives_merged_logits, assert_same_rewards, load, train
from test_model_files import assert_same_logits, assert_samples_as, warnings_of
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

MODELS = SOURCE / "tests/fixtures/models"
PROCESSOR = {"preprocessor_config.json": '{"size": 8}', "processor_config.json": "{}\n"}

each_wrapper = pytest.mark.parametrize("wrapper", WRAPPERS)


def changed_parts(start, end):
    """Whether the language model's tensors have all changed, and whether any other has."""
    before, after = (load(AutoModelForImageTextToText, f).state_dict() for f in (start, end))
    ours, others = [], []
    for name, tensor in before.items():
        is_ours = "language_model" in name or name.startswith("lm_head")
        (ours if is_ours else others).append(not torch.equal(tensor.float(), after[name].float()))
    assert ours and others
    return all(ours), any(others)


@each_wrapper
def test_an_export_has_the_rest_of_the_model_as_it_was(tmp_path, wrapper):
    source = shutil.copytree(MODELS / wrapper, tmp_path / "source")
    for name, text in PROCESSOR.items():
        (source / name).write_text(text)
    output = train(tmp_path, "sft", source, ranks_per_node=2, sharding=dict(stage=3))
    shutil.rmtree(source)
    exported = run(tmp_path / "export", task="export", model=output / "checkpoints/step-3")
    retrained = train(tmp_path, "dpo", output / "final")

    for final in (job / "final" for job in (output, exported, retrained)):
        assert policy_class(final) is policy_class(MODELS / wrapper)
        assert changed_parts(MODELS / wrapper, final) == (True, False)
        assert {name: (final / name).read_text() for name in PROCESSOR} == PROCESSOR
    expected = load(AutoModelForImageTextToText, exported / "final")
    assert_samples_as(tmp_path / "samples", output / "final", expected)


@each_wrapper
def test_peft_loads_the_adapter_onto_the_whole_model(tmp_path, wrapper):
    output = train(tmp_path, "sft", dict(path=MODELS / wrapper, lora=LORA))
    assert_adapter_gives_merged_logits(AutoModelForImageTextToText, MODELS / wrapper, output)
    merged = load(AutoModelForImageTextToText, output / "final")
    for kind in AutoPeftModel, AutoPeftModelForCausalLM:
        assert_same_logits(
            kind.from_pretrained(output / "final-adapter", dtype=torch.float32), merged
        )


@pytest.mark.parametrize(
    "wrapper, targets",
    [("qwen3_5", None), ("qwen3_5_moe", None), ("qwen3_5_moe", ["experts.down_proj"])],
)
def test_peft_refuses_the_adapter_for_the_language_model_alone(tmp_path, wrapper, targets):
    output = train(tmp_path, "sft", dict(path=MODELS / wrapper, lora=dict(LORA, targets=targets)))
    assert_adapter_gives_merged_logits(AutoModelForImageTextToText, MODELS / wrapper, output)
    alone = AutoModelForCausalLM.from_pretrained(MODELS / wrapper)
    with pytest.raises(ValueError, match="(?i)target"):
        PeftModel.from_pretrained(alone, output / "final-adapter")


@pytest.mark.parametrize("wrapper", ["gemma3", "qwen3_5"])
def test_peft_loads_a_reward_models_adapter(tmp_path, wrapper):
    output = train(tmp_path, "reward", dict(path=MODELS / wrapper, lora=LORA))
    adapted = AutoPeftModelForSequenceClassification.from_pretrained(
        output / "final-adapter", num_labels=1, dtype=torch.float32
    )
    assert_same_logits(adapted, load(AutoModelForSequenceClassification, output / "final"))


def test_a_job_warns_if_its_export_will_lack_the_vision_tower(tmp_path):
    random = train(tmp_path, "sft", dict(path=MODELS / "gemma3", init="random"))
    for name, model in dict(whole=MODELS / "gemma3", bare=random / "final").items():
        output = run(tmp_path / name, task="export", model=model)
        _, info = AutoModelForImageTextToText.from_pretrained(
            output / "final", output_loading_info=True
        )
        assert ("vision tower" in warnings_of(output)) == bool(info["missing_keys"])
    assert "vision tower" in warnings_of(random)


def write_adapter(folder, base, trained):
    """PEFT adapts the vision tower's q_proj too."""
    torch.manual_seed(0)
    whole = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    model = get_peft_model(whole, LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name and trained in name:
                parameter.normal_(std=0.1)
    model.save_pretrained(folder)
    return model


@each_wrapper
def test_an_adapter_that_peft_trained_on_text_loads_and_trains_on(tmp_path, wrapper):
    model = dict(path=MODELS / wrapper, adapter=tmp_path / "adapter")
    expected = write_adapter(model["adapter"], model["path"], trained="language_model")
    assert_samples_as(tmp_path / "before", model, expected)

    output = train(tmp_path, "sft", model)
    base = AutoModelForImageTextToText.from_pretrained(model["path"], dtype=torch.float32)
    after = load(PeftModel, base, output / "final-adapter")
    assert_samples_as(tmp_path / "after", output / "final", after)


def test_an_adapter_that_has_trained_the_vision_tower_is_refused(tmp_path):
    write_adapter(tmp_path / "adapter", MODELS / "gemma3", trained="vision_tower")
    with pytest.raises(AssertionError, match="has trained .*vision_tower.*only the language model"):
        train(tmp_path, "sft", dict(path=MODELS / "gemma3", adapter=tmp_path / "adapter"))


def test_a_reward_model_and_its_critic_load_as_transformers_classifiers(tmp_path):
    reward = train(tmp_path, "reward", MODELS / "gemma3") / "final"
    keys = dict(rewards=[dict(model=reward)], generation=dict(max_new_tokens=8))
    output = train(tmp_path, "ppo", MODELS / "gemma3", **keys)
    assert [line["logprob_gap"] for line in read_lines(output / "metrics.jsonl")] == [0, 0, 0]
    for name, final in dict(reward=reward, critic=output / "final-critic").items():
        (tmp_path / f"of-{name}").mkdir()
        assert_same_rewards(tmp_path / f"of-{name}", final)
        config = json.loads((final / "config.json").read_text())
        assert config["architectures"] == ["Gemma3ForSequenceClassification"]
