"""Rows in the forms that people have get the text that transformers and trl give the usual form."""

import json
import shutil

import pytest
import torch
from baton import SOURCE, read_lines, run
from test_chat_templates import TEMPLATES, TOKENIZERS, TOOL, ask, say
from test_conversations import baton, model  # noqa: F401 (a fixture)
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.data_utils import apply_chat_template

TOOLS = [{"type": "function", "function": TOOL}]
QUESTION = say("user", "How many eggs?")


@pytest.fixture
def both(model):  # noqa: F811
    """For a template's name: transformers' tokenizer, and a function from a row to its samples."""

    def open_both(name, task="sft"):
        path = TEMPLATES / f"{name}.jinja"
        peer = AutoTokenizer.from_pretrained(model[0], chat_template=path.read_text())

        def samples(row):
            [reply] = baton(model, path, [row], task)
            assert reply.get("warnings") == [], reply
            return [(sample["text"], sample["spans"]) for sample in reply["samples"]]

        return peer, samples

    return open_both


def render(peer, messages, **options):
    return peer.apply_chat_template(messages, tokenize=False, **options)


@pytest.mark.parametrize(
    "turn, sampled",
    [
        (say("assistant", "<think>long</think>short"), "long</think>short"),
        (say("assistant", "<think>\nlong\n</think>\n\nshort"), "long\n</think>\n\nshort"),
        (say("assistant", "long</think>short"), "long</think>short"),
        (say("assistant", "short", reasoning="long"), "long\n</think>\n\nshort"),
    ],
)
def test_reasoning_that_a_template_cuts_follows_its_generation_prompt(both, turn, sampled):
    peer, samples = both("deepseek_r1_distill")
    messages, sampled = [QUESTION, turn] * 2, sampled + "<｜end▁of▁sentence｜>"
    context = [QUESTION, say("assistant", "\n\nshort" if "\n" in sampled else "short"), QUESTION]
    prompts = [render(peer, context[:count], add_generation_prompt=True) for count in (1, 3)]
    assert samples({"messages": messages}) == [(prompt + sampled, [sampled]) for prompt in prompts]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_earlier_reasoning_is_trained_in_a_sample_of_its_own(both, field):
    peer, samples = both("qwen3")
    call = {"type": "function", "function": {"name": "count", "arguments": {"shelf": 2}}}
    messages = [
        QUESTION,
        say("assistant", "", tool_calls=[call], **{field: "Look."}),
        say("tool", "9"),
        say("assistant", "Nine.", **{field: "Say it."}),
        say("user", "Sure?"),
        say("assistant", "Yes.", **{field: "I am."}),
    ]

    def sampled(index):
        prompt = render(peer, messages[:index], add_generation_prompt=True)
        return render(peer, messages[: index + 1]).removeprefix(prompt).rstrip()

    assert "Look." in sampled(1)
    assert samples({"messages": messages}) == [
        (render(peer, messages[:4]), [sampled(1), sampled(3)]),
        (render(peer, messages), [sampled(5)]),
    ]


def test_a_jobs_loss_is_the_mean_over_all_of_a_rows_samples(tmp_path):
    folder = SOURCE / "tests/fixtures/models/llama"
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.reasoning_content if loop.last }}"
        "{{ m.content }}{{ eos_token }}{% endfor %}{{ 'a:' if add_generation_prompt }}"
    )
    messages = [say("user", "1"), say("assistant", "2", reasoning="3")]
    messages += [say("user", "4"), say("assistant", "5", reasoning="678")]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages}))
    job = dict(model=dict(path=folder, chat_template=template), data=dict(train="rows.jsonl"))
    out = run(tmp_path / "out", task="sft", training=dict(steps=1, batch_size=1), **job)

    peer = AutoTokenizer.from_pretrained(folder, chat_template=template)
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    losses = []
    for end in (2, 4):
        prompt = peer.apply_chat_template(messages[: end - 1], add_generation_prompt=True).input_ids
        ids = torch.tensor(peer.apply_chat_template(messages[:end]).input_ids)
        logits = network(ids[None]).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none")
    [step] = read_lines(out / "metrics.jsonl")
    assert step["loss"] == pytest.approx(torch.stack(losses).mean().item(), rel=1e-4)


@pytest.mark.parametrize("template", ["qwen3", "qwen2_5", "llama3_2"])
def test_other_spellings_get_the_text_of_the_usual_one(both, template):
    peer, samples = both(template)
    function = {"name": "weather", "arguments": {"city": "Zürich"}}
    usual = [
        say("system", "Be brief."),
        QUESTION,
        say("assistant", "", tool_calls=[{"type": "function", "function": function}]),
        say("tool", "9"),
        say("assistant", "Nine."),
    ]
    spelt = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
    other = [
        say("system" if template == "llama3_2" else "developer", "Be brief."),
        say("user", [{"type": "text", "text": "How many eggs?"}]),
        say("assistant", None, tool_calls=[{"type": "function", "function": spelt}]),
        say("tool", [{"type": "text", "text": "9"}]),
        say("assistant", "Nine.", tool_calls=[]),
    ]
    date = {"date_string": "1 Jan 2025"}
    row = {"messages": json.dumps(other), "tools": TOOLS, "chat_template_kwargs": date}
    [(text, _)] = samples(row)
    assert text == render(peer, usual, tools=TOOLS, **date)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3", "gemma3", "smollm2"])
@pytest.mark.parametrize("begun", ["There are", "There are ", ""])
def test_a_partial_turn_is_continued_as_in_trl(both, template, begun):
    peer, samples = both(template, "generate")
    row = {"prompt": [QUESTION, say("assistant", begun)]}
    assert samples(row) == [(apply_chat_template(row, peer)["prompt"], [])]


def test_a_pairs_prompt_may_be_in_messages(both):
    peer, samples = both("qwen2_5", "dpo")
    sides = {"chosen": [say("assistant", "Nine.")], "rejected": [say("assistant", "Ten.")]}
    usual = apply_chat_template({"prompt": [QUESTION], **sides}, peer)
    expected = [(usual["prompt"] + usual[side], [usual[side].rstrip()]) for side in sides]
    assert samples({"messages": [QUESTION], **sides}) == expected


NAMED = {
    "default": "plain {{ image_token }}{{ turn_token }}{{ messages[0].content }}",
    "tool_use": "{{ tools[0].function.name }}: {{ messages[0].content }}",
    "rag": "unused",
}


@pytest.mark.parametrize("place", ["tokenizer_config.json", "files"])
def test_named_templates_and_tokens_before_and_after_export(tmp_path, place):
    folder, export = shutil.copytree(TOKENIZERS / "llama3", tmp_path / "model"), tmp_path / "export"
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"image_token": "<image>", "extra_special_tokens": {"turn_token": "<|eot_id|>"}}
    settings["chat_template"] = [{"name": name, "template": text} for name, text in NAMED.items()]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if place == "files":
        AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
        assert (folder / "additional_chat_templates" / "tool_use.jinja").exists()
    export.mkdir()
    assert "error" not in ask(dict(open=folder), dict(save=export))[1]
    original, exported = (AutoTokenizer.from_pretrained(path) for path in (folder, export))
    assert exported.chat_template == NAMED
    for variables in [{}, {"tools": TOOLS}]:
        ids = original.apply_chat_template([QUESTION], **variables).input_ids
        assert exported.apply_chat_template([QUESTION], **variables).input_ids == ids
        for path in (folder, export):
            _, reply = ask(dict(open=path), dict(messages=[QUESTION], variables=variables))
            assert reply["ids"] == ids


def test_a_processors_template_is_the_last_resort(tmp_path):
    folder = shutil.copytree(TOKENIZERS / "llama3", tmp_path / "model")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "processor"}))
    assert ask(dict(open=folder), dict(messages=[QUESTION]))[1]["text"] == "processor"
    (folder / "chat_template.jinja").write_text("own")
    assert ask(dict(open=folder), dict(messages=[QUESTION]))[1]["text"] == "own"


@pytest.mark.parametrize(
    "template, token",
    [
        ("qwen3", "<|im_end|>"),
        ("qwen3_training", "<|im_end|>"),
        ("llama3_2", "<|eot_id|>"),
        ("gemma3", "<end_of_turn>"),
        ("mistral_v3", "</s>"),
        ("phi3", "<|end|>"),
        ("gptoss", "<|return|>"),
        ("glm4moe", "<|user|>"),
        ("deepseek_r1_distill", "<｜end▁of▁sentence｜>"),
    ],
)
def test_the_token_that_ends_a_turn(model, template, token):  # noqa: F811
    source = (TEMPLATES / f"{template}.jinja").read_text()
    [reply] = ask(dict(open=model[0], chat_template=source))
    assert reply["end_of_turn"] == model[1].token_to_id(token)


def test_a_turn_that_ends_in_ordinary_text_has_no_such_token():
    source = (TEMPLATES / "gemma3.jinja").read_text()
    [reply] = ask(dict(open=TOKENIZERS / "qwen2", chat_template=source))
    assert reply["end_of_turn"] == -1
