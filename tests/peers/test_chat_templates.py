"""Real chat templates, from the trl package, and saved tokenizers, against transformers."""

import json
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
from baton import BUILD, SOURCE
from transformers import AutoTokenizer

FIXTURES = SOURCE / "tests" / "fixtures" / "text"
TOKENIZERS = FIXTURES / "tokenizers"
TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"


def say(role, content, **more):
    return {"role": role, "content": content, **more}


CALL = {"name": "weather", "arguments": {"city": "Zürich", "days": 2, "units": ["c", None]}}
TOOL = {
    "name": "weather",
    "description": "Tells the weather.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where.", "enum": ["Zürich", "Oslo"]},
            "days": {"type": "integer", "description": "How long.", "default": 1},
            "units": {"type": "array", "description": "Which.", "items": {"type": "string"}},
        },
        "required": ["city"],
    },
}
TWO_TURNS = [
    say("user", "QUESTION one"),
    say("assistant", "First answer."),
    say("user", "QUESTION two"),
    say("assistant", "Second answer, é."),
]
THOUGHTS = [
    say("user", "QUESTION one"),
    say("assistant", "<think>\nhm\n</think>\n\nFirst answer."),
    say("user", "QUESTION two"),
    say("assistant", "<think>\nwell\n</think>\n\nSecond answer."),
]
TOOL_USE = [
    say("user", "QUESTION one"),
    say("assistant", "", tool_calls=[{"type": "function", "id": "abcdefghi", "function": CALL}]),
    say("tool", "RESULT", name="weather", tool_call_id="abcdefghi"),
    say("assistant", "Sunny.", reasoning_content="So.", thinking="So."),
]
CONVERSATIONS = [
    [say("user", " Hello,\n 世界 {{ x }} 🙂\n")],
    [say("system", "Be brief."), *TWO_TURNS[:3]],
    [say(message["role"], [{"type": "text", "text": message["content"]}]) for message in TWO_TURNS],
    TWO_TURNS,
    THOUGHTS,
    TOOL_USE,
]
SETTINGS = [{}, {"enable_thinking": False}, {"tools": [{"type": "function", "function": TOOL}]}]


def ask(*requests):
    lines = "".join(json.dumps(request, default=str) + "\n" for request in requests)
    command = [BUILD / "tests" / "text" / "text-driver"]
    result = subprocess.run(command, input=lines.encode(), stdout=subprocess.PIPE, check=True)
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture(scope="module")
def peer():
    return AutoTokenizer.from_pretrained(TOKENIZERS / "llama3")


@pytest.mark.parametrize("path", sorted(TEMPLATES.glob("*.jinja")), ids=lambda path: path.stem)
def test_renders_as_transformers_does(peer, path):
    source = path.read_text()
    cases = [(messages, prompt) for messages in CONVERSATIONS for prompt in (False, True)]
    rendered = 0
    for settings in SETTINGS:
        opening = dict(open=peer.name_or_path, chat_template=source, chat_template_kwargs=settings)
        replies = ask(opening, *[dict(messages=messages, prompt=end) for messages, end in cases])
        for (messages, prompt), reply in zip(cases, replies[1:], strict=True):
            options = dict(chat_template=source, add_generation_prompt=prompt, **settings)
            try:
                text = peer.apply_chat_template(messages, tokenize=False, **options)
            except Exception:
                assert "error" in reply
                continue
            assert reply.get("text") == text, reply.get("error")
            rendered += 1
            # A template that takes only lists of parts writes none of these texts in transformers.
            if messages is TWO_TURNS and "QUESTION" in text:
                assert reply["ids"] == peer.encode(text, add_special_tokens=False)
            if messages is TWO_TURNS and not prompt and "First answer" in text:
                turns = [peer.decode(reply["ids"][start:end]) for _, start, end in reply["turns"]]
                assert len(turns) == 2 and "First answer." in turns[0] and "Second" in turns[1]
                assert "QUESTION" not in "".join(turns)
    assert rendered > 0


CALLED = f"<tool_call>\n{json.dumps(CALL, ensure_ascii=False)}\n</tool_call>"
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
FIRST, SECOND = TWO_TURNS[1]["content"], TWO_TURNS[3]["content"]


@pytest.mark.parametrize(
    "template, folder, end, messages, settings, bodies",
    [
        ("llama3", "llama3", "<|eot_id|>", TWO_TURNS, {}, [FIRST, SECOND]),
        ("llama3_2", "llama3", "<|eot_id|>", TWO_TURNS, {}, [FIRST, SECOND]),
        ("mistral_v3", "mistral", "</s>", TWO_TURNS, {}, [FIRST, SECOND]),
        ("smollm2", "qwen2", "<|im_end|>", TWO_TURNS, {}, [FIRST, SECOND]),
        ("qwen2_5", "qwen2", "<|im_end|>", TOOL_USE, {}, [CALLED, "Sunny."]),
        ("qwen3", "qwen2", "<|im_end|>", TWO_TURNS, {}, [FIRST, EMPTY_THOUGHT + SECOND]),
        ("qwen3", "qwen2", "<|im_end|>", TWO_TURNS, SETTINGS[1], [FIRST, SECOND]),
        ("qwen3", "qwen2", "<|im_end|>", THOUGHTS, {}, [FIRST, THOUGHTS[3]["content"]]),
    ],
)
def test_finds_the_assistant_turns(template, folder, end, messages, settings, bodies):
    source = (TEMPLATES / f"{template}.jinja").read_text()
    opening = dict(open=TOKENIZERS / folder, chat_template=source)
    _, reply = ask(opening | dict(chat_template_kwargs=settings), dict(messages=messages))
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZERS / folder)
    turns = [tokenizer.decode(reply["ids"][start:stop]) for _, start, stop in reply["turns"]]
    assert turns == [body + end for body in bodies]


@pytest.mark.parametrize("folder", sorted(TOKENIZERS.iterdir()), ids=lambda path: path.name)
def test_transformers_loads_what_is_saved(folder, tmp_path):
    texts = json.loads((FIXTURES / "texts.json").read_text())
    end = {"qwen2": "<|im_end|>", "opt": "<unk>"}.get(folder.name)
    source = (TEMPLATES / "qwen3.jinja").read_text()
    opening = dict(open=folder, eos_token=end, chat_template=source)
    _, _, chat, *replies = ask(
        opening | dict(chat_template_kwargs=SETTINGS[1]),
        dict(save=tmp_path),
        dict(messages=TWO_TURNS[:3], prompt=True),
        *[dict(text=text) for text in texts],
    )
    model_type = folder.name if folder.name in ("gpt2", "opt", "qwen2", "bloom") else "llama"
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    saved = AutoTokenizer.from_pretrained(tmp_path)
    assert saved(texts)["input_ids"] == [reply["ids"] for reply in replies]
    assert saved.eos_token == (end or AutoTokenizer.from_pretrained(folder).eos_token)
    assert chat["text"].endswith(EMPTY_THOUGHT)
    assert (
        saved.apply_chat_template(TWO_TURNS[:3], add_generation_prompt=True).input_ids
        == (chat["ids"])
    )
