"""Under every chat template that trl ships, all that a conversation says is in its tokens, with the
loss on the assistant's part, or else the job names the cause."""

import json
import os
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path
from random import Random

import pytest
from baton import BUILD
from conversations import WORD, Maker, Turn, tools, usual
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

TEMPLATES = sorted((Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))
SEED = os.environ.get("BATON_TEST_SEED", "0")
ROWS = 12
ENDS = {"bos_token": "<s>", "eos_token": "</s>"}
TAG = re.compile(r"<[/|｜]*[\w▁]+[|｜]?>|\[/?[A-Z_]{4,}\]")
CAUSES = r"template leaves out|template refuses|template: line \d+: cannot"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A tokenizer of bytes, and of every template's tags; those that frame turns are special."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tags = {tag for path in TEMPLATES for tag in TAG.findall(path.read_text())} | {*ENDS.values()}
    for tag in sorted(tags):
        special = bool(re.search(r"[|｜]|_of_|</?s>|INST", tag))
        tokenizer.add_tokens([AddedToken(tag, special=special, normalized=False)])
    folder = tmp_path_factory.mktemp("model")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(ENDS))
    return folder, tokenizer


def baton(model, path, rows, task="sft"):
    """Each row's reply. A sample becomes its text and the texts of its trained spans."""
    folder, tokenizer = model
    config = {"task": task, "output_dir": "out", "model": {"path": folder, "chat_template": path}}
    config["data"] = {"train": "row.jsonl", "max_tokens": 99999, "max_prompt_tokens": 99999}
    (folder / "run.json").write_text(json.dumps(config, default=str))
    command = [BUILD / "tests" / "data" / "data_show", folder / "run.json", "--each"]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    result = subprocess.run(command, input=lines, stdout=subprocess.PIPE, text=True, check=True)
    replies = [json.loads(line) for line in result.stdout.splitlines()]
    for sample in (sample for reply in replies for sample in reply.get("samples", [])):
        ids = sample["ids"]
        sample["text"] = tokenizer.decode(ids, skip_special_tokens=False)
        spans = [ids[start:end] for start, end in sample["trained"]]
        sample["spans"] = [tokenizer.decode(span, skip_special_tokens=False) for span in spans]
    return replies


class Peer:
    """What transformers makes of a conversation in its usual spelling."""

    def __init__(self, source, turns):
        self.source, self.turns = source, turns

    def render(self, count, **options):
        messages = [usual(turn) for turn in self.turns[:count]]
        options |= dict(tools=tools(self.turns), chat_template=self.source, **ENDS)
        try:
            texts, blocks = render_jinja_template([messages], **options)
        except Exception:
            return "", []
        return texts[0], [texts[0][start:end] for ranges in blocks for start, end in ranges]

    def holds(self, count):
        """Whether it writes all of the last turn, and all but the reasoning of the others."""
        text, _ = self.render(count)
        earlier = [turn.words().items() for turn in self.turns[: count - 1]]
        needed = [word for words in earlier for word, part in words if part != "reasoning"]
        return all(word in text for word in [*needed, *self.turns[count - 1].words()])

    def sampled(self, index):
        """What a model must write after the generation prompt, to make turn `index`."""
        if re.search(r"{%-? *generation", self.source):
            _, blocks = self.render(index + 1, return_assistant_tokens_mask=True)
            if len(blocks) == sum(turn.role == "assistant" for turn in self.turns[: index + 1]):
                return blocks[-1]
        prompt, _ = self.render(index, add_generation_prompt=True)
        whole, _ = self.render(index + 1)
        shared = len(os.path.commonprefix([prompt, whole]))
        halved = [tag.start() for tag in TAG.finditer(whole) if tag.start() < shared < tag.end()]
        rest = whole[min([shared, *halved]) :]
        if prompt == self.render(index)[0]:  # it ends every conversation with the header, or none
            rest = re.sub(r"(?s)(<\|eot_id\|>).*", r"\1", rest)
        own = self.turns[index].words()
        # Some templates write the context differently once a turn follows it.
        return rest if all(word in own for word in WORD.findall(rest)) else None


def outline(span):
    """Less what rightly differs with a turn's place: white space, empty thoughts, the last tags."""
    span = re.sub(r"\s", "", span)
    span = re.sub(r"^(<think>)?(</think>)?", "", span)
    return re.sub(f"({TAG.pattern})+$", "", span)


def check_refusal(error, turns, peer, row):
    """A refusal gives its cause, and is not for a conversation that the template can write."""
    assert re.search(CAUSES, error)
    has_ids = "messages" in row or not tools(turns)
    assert not (
        has_ids and all(peer.holds(n + 1) for n, t in enumerate(turns) if t.role == "assistant")
    )


def check_words(reply, turns):
    warnings = " ".join(reply["warnings"])
    text = "".join(sample["text"] for sample in reply["samples"])
    spans = [span for sample in reply["samples"] for span in sample["spans"]]
    trained = "".join(spans)
    for turn in turns:
        for word, part in turn.words().items():
            named = f"leaves out the {part} of" in warnings
            if turn.role == "assistant" and turn.trained:
                named = named or (word in text and "from its generation block" in warnings)
                assert sum(word in span for span in spans) in ((0, 1) if named else (1,)), word
            else:
                assert word not in trained, word
                # A model is sampled without what its template drops from earlier turns.
                assert word in text or named or part in ("reasoning", "text beside the tool calls")
    assert "None" not in trained and "{'" not in text and '\\"key' not in text


def check_spans(reply, turns, peer):
    """Each span is what transformers puts after the generation prompt, where it can tell."""
    indexes = [n for n, turn in enumerate(turns) if turn.role == "assistant" and turn.trained]
    spans = [span for sample in reply["samples"] for span in sample["spans"]]
    assert len(spans) == len(indexes)
    for index, span in zip(indexes, spans, strict=True):
        # Gemma 4 moves the text beside a call past the result, so what follows has no clear start.
        earlier = [turn for turn in turns[:index] if turn.role == "assistant"][-1:]
        moved = any(turn.calls and (turn.text or turn.unusual) for turn in earlier)
        usual_spelling = not turns[index].unusual and not moved
        expected = peer.sampled(index) if usual_spelling and peer.holds(index + 1) else None
        if expected is None:
            continue
        assert outline(span) == outline(expected)
        if index == indexes[-1]:
            assert span.strip() == expected.strip() or span.startswith(expected.rstrip())


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_all_is_trained_or_named(model, path):
    maker = Maker(Random(f"{SEED} {path.stem}"))
    conversations = [maker.conversation() for _ in range(ROWS)]
    rows = [maker.row(turns) for turns in conversations]
    accepted = 0
    for turns, row, reply in zip(conversations, rows, baton(model, path, rows), strict=True):
        print(json.dumps(row), reply.get("error"), reply.get("warnings"))
        print([(sample["text"], sample["spans"]) for sample in reply.get("samples", [])])
        peer = Peer(path.read_text(), turns)
        if "error" in reply:
            check_refusal(reply["error"], turns, peer, row)
            continue
        check_words(reply, turns)
        check_spans(reply, turns, peer)
        accepted += 1
    assert accepted > 0


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_pairs_hold_their_prompts_and_finish_a_begun_turn(model, path):
    maker = Maker(Random(f"{SEED} pairs {path.stem}"))
    cases = []
    for column in ["prompt", "messages", "conversations", None]:
        *prompt, chosen = maker.conversation()
        rejected = maker.assistant(thinks=True, text=maker.text())
        rejected.trained = True
        if column and maker.chance(0.5):
            prompt.append(Turn("assistant", maker.word() + " "))
            chosen.reasoning = rejected.reasoning = ""
        messages = [maker.openai(turn) for turn in prompt]
        row = {"tools": tools(prompt)} | ({column: messages} if column else {})
        for side, turn in {"chosen": chosen, "rejected": rejected}.items():
            row[side] = maker.maybe_json([*([] if column else messages), maker.openai(turn)])
        for turn in prompt:
            turn.trained = False
        cases.append((row, prompt, [chosen, rejected]))
    replies = baton(model, path, [row for row, _, _ in cases], "dpo")
    for (row, prompt, answers), reply in zip(cases, replies, strict=True):
        print(json.dumps(row), reply.get("error"), reply.get("warnings"))
        print([(sample["text"], sample["spans"]) for sample in reply.get("samples", [])])
        if "error" in reply:
            assert re.search(CAUSES, reply["error"])
            continue
        for answer, sample in zip(answers, reply["samples"], strict=True):
            check_words(reply | {"samples": [sample]}, [*prompt, answer])
            assert len(sample["spans"]) == 1
