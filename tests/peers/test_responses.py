"""Episodes over HTTP with scripted turns, against transformers' parser and TRL's tool loop."""

import json
import random
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from types import MethodType, SimpleNamespace
from urllib.parse import urlsplit

import openai
import pytest
from baton import BUILD, SOURCE, until
from transformers import AutoTokenizer
from transformers.utils import get_json_schema
from trl import GRPOTrainer
from trl import chat_template_utils as trl

TOKENIZERS = SOURCE / "tests" / "fixtures" / "text" / "tokenizers"
TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # completions.create
QUESTION = [{"role": "user", "content": "Will it rain?"}]


def weather(city: str, days: int = 1, exact: bool = False, at: list[float] | None = None) -> str:
    """Tells the weather.

    Args:
        city: Where.
        days: How long.
        exact: Whether to be.
        at: The hours.
    """
    return f"{days} wet days in {city}, é\n"


TOOLS = [get_json_schema(weather)]


def hermes(arguments):
    return f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': arguments})}\n</tool_call>"


def tags(arguments):
    spelt = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in spelt.items())
    return f"<tool_call>\n<function=weather>\n{inner}</function>\n</tool_call>"


def bare(arguments):
    return json.dumps({"name": "weather", "parameters": arguments}, ensure_ascii=False)


# A template's tokenizer, how it writes a call, and how a turn starts and stops thinking.
FAMILIES = {
    "qwen2_5": ("qwen2", hermes, ""),
    "qwen3": ("qwen2", hermes, "<think>\n{}\n</think>\n\n"),
    "qwen3_thinking_2507": ("qwen2", hermes, "{}\n</think>\n\n"),
    "qwen3_5_think": ("qwen2", tags, "{}\n</think>\n\n"),
    "qwen3_5_nothink": ("qwen2", tags, ""),
    "llama3_1": ("llama3", bare, ""),
    "llama3_2": ("llama3", bare, ""),
}


class Endpoint:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder

    def command(self, **command):
        print(json.dumps(command), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def open(self, family, template=None, stored=None, special=(), **options):
        name, self.call, self.thought = FAMILIES[family]
        self.tokenizer = tokenizer = AutoTokenizer.from_pretrained(TOKENIZERS / name)
        if name == "qwen2":
            tokenizer.eos_token = "<|im_end|>"
            tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
        tokenizer.add_tokens(list(special), special_tokens=True)
        tokenizer.chat_template = template or (TEMPLATES / f"{family}.jinja").read_text()
        tokenizer.response_template = stored
        tokenizer.save_pretrained(self.folder)
        if not template and not stored:
            trl.add_response_schema(tokenizer)
        reply = self.command(open=str(self.folder), end_tokens=[tokenizer.eos_token_id], **options)
        self.url = reply.get("base_url")
        self.client = self.url and openai.OpenAI(base_url=self.url, api_key="none", max_retries=0)
        return reply

    def begin(self, *turns, max_new_tokens=4000, max_turns=0):
        limits = {"max_new_tokens": max_new_tokens, "max_turns": max_turns}
        self.client.api_key = self.command(begin=limits)["api_key"]
        self.command(script=turns)

    def end(self):
        return self.command(end=True)["branches"]

    def held(self):
        return self.command(script=[])["held"]

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def turn(self, text, ends=True):
        """Ids that no tokenizer would choose: a character at a time, but for added tokens."""
        added = self.tokenizer.added_tokens_decoder
        pieces = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        ids, done = [], 0
        for token, (start, end) in zip(pieces.input_ids, pieces.offset_mapping, strict=True):
            if token in added:
                ids += [i for letter in text[done:start] for i in self.encode(letter)] + [token]
                done = end
        ids += [i for letter in text[done:] for i in self.encode(letter)]
        return ids + [self.tokenizer.eos_token_id] * ends

    def chat(self, messages=QUESTION, tools=TOOLS, **options):
        return self.client.chat.completions.create(
            model="any", messages=messages, tools=tools, **options
        )

    def say(self, *arguments, **options):
        return self.chat(*arguments, **options).choices[0].message.to_dict()

    def prompt(self, messages=QUESTION):
        return self.tokenizer.apply_chat_template(
            messages, tools=TOOLS, add_generation_prompt=True, return_dict=False
        )


@pytest.fixture
def endpoint(tmp_path):
    program = BUILD / "tests" / "serve" / "scripted-endpoint"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program], text=True, **pipes) as process:
        yield Endpoint(process, tmp_path)
    assert process.returncode == 0


def essence(message):
    calls = [call["function"] for call in message.get("tool_calls") or []]
    decoded = [json.loads(a) if isinstance(a := c["arguments"], str) else a for c in calls]
    return (
        message.get("content") or "",
        message.get("reasoning_content") or "",
        json.dumps([[call["name"] for call in calls], decoded]),
    )


def gather(stream):
    message = {"content": "", "reasoning_content": "", "tool_calls": []}
    for chunk in stream:
        for key, value in chunk.choices[0].delta.to_dict().items():
            if key in message:
                message[key] += value
    return message


def random_turn(endpoint, chance, calls):
    words = ["Rain", " é", "世界", "\n", " ", "a < b", "<tool", "</thin", '{"name"', "}", "🙂", "7"]

    def text():
        return "".join(chance.choices(words, k=chance.randint(0, 5)))

    def call():
        options = {"days": chance.randint(1, 9), "exact": True, "at": [0.1, 2]}
        chosen = chance.sample(sorted(options), chance.randint(0, 3))
        city = chance.choice(["Zürich", "75001", 'a "b"\nc}', "true"])
        return endpoint.call({"city": city} | {key: options[key] for key in chosen})

    if endpoint.call is bare:
        return call() if calls else text()
    return endpoint.thought.format(text()) + "\n".join([text(), *(call() for _ in range(calls))])


@pytest.mark.parametrize("stored", [False, True], ids=["known", "stored"])
@pytest.mark.parametrize("family", FAMILIES)
def test_replies_are_parsed_as_in_transformers(endpoint, family, stored):
    endpoint.open(family)
    if stored:
        endpoint.open(family, stored=endpoint.tokenizer.response_template)
    chance, prompt = random.Random(family), endpoint.prompt()
    for number in range(12):
        ids = endpoint.turn(random_turn(endpoint, chance, number % 3))
        expected = essence(endpoint.tokenizer.parse_response(ids, prefix=prompt, tools=TOOLS))
        endpoint.begin(ids, ids)
        assert essence(endpoint.say()) == expected
        assert essence(gather(endpoint.chat(stream=True))) == expected


def test_a_response_template_of_the_users_own(endpoint):
    calls = {
        "open": ["CALLS:", "CALLS::"],
        "close_pattern": r";|\Z",
        "content": "json",
        "transform_each": True,
        "transform": {"type": "function", "function": {"name": "{f}", "arguments": "{with.all}"}},
    }
    notes = {"open": "((", "close": "))", "repeats": True, "join": "+"}
    fields = {"tool_calls": calls, "reasoning_content": notes, "content": {"close": "<|im_end|>"}}
    template = {"start_anchor": "assistant\n", "fields": fields}
    endpoint.open("qwen2_5", response_template=template)
    endpoint.tokenizer.response_template = template
    ids = endpoint.turn('((a))((b)) So CALLS::[{"f": "weather", "with": {"all": {"days": "3"}}}];')
    endpoint.begin(ids)
    expected = endpoint.tokenizer.parse_response(ids, prefix=endpoint.prompt(), tools=TOOLS)
    assert essence(endpoint.say()) == essence(expected)
    assert essence(expected) == ("So", "a+b", '[["weather"], [{"days": 3}]]')

    calls["content"] = "kv-lines"
    refusal = endpoint.open("qwen2_5", response_template=template)["error"]
    assert 'field "tool_calls": the content parser "kv-lines" is not supported' in refusal


def test_a_template_that_only_asks_for_calls_in_its_system_text(endpoint):
    """SmolLM3's does so, never renders a message's tool_calls, and obeys "/no_think"."""
    endpoint.open(
        "qwen3",
        template="{{ tools | tojson }} Write <tool_call>{name, arguments}</tool_call>."
        "{% set skip = '<think></think>' if '/no_think' in messages[0].content else '' %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ skip if m.role == 'assistant' else '' }}{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{{ skip }}{% endif %}",
    )
    start, result = (
        [{"role": "system", "content": "/no_think"}, *QUESTION],
        {"role": "tool", "content": "wet"},
    )
    call, last = endpoint.encode(hermes({}) + "<|im_end|>"), endpoint.turn("Yes")
    expected = (
        endpoint.prompt([*start, {"role": "assistant", "content": hermes({})}, result]) + last
    )
    endpoint.begin(call, last)
    reply = endpoint.say(start)
    assert essence(reply) == ("", "", '[["weather"], [{}]]')
    endpoint.say([*start, reply, result])
    assert [branch["ids"] for branch in endpoint.end()] == [expected]

    endpoint.begin(last)  # where the call was not sampled, it is written into the text
    endpoint.say([*start, reply, result])
    assert [branch["ids"] for branch in endpoint.end()] == [expected]
    endpoint.begin(endpoint.turn(hermes({}).partition('"name": "')[2]))
    assert essence(endpoint.say(start, tool_choice="required")) == essence(reply)


def test_mistrals_calls_are_read_back_from_what_its_template_writes(endpoint):
    template = (TEMPLATES / "mistral_medium_3_5.jinja").read_text()
    endpoint.open("qwen2_5", template=template, special=["[TOOL_CALLS]", "[ARGS]"])
    functions = [dict(name="weather", arguments=dict(city=city)) for city in ("Oslo", "[a]")]
    calls = [dict(type="function", function=function) for function in functions]
    message = dict(role="assistant", content="Well.", tool_calls=calls)
    whole = endpoint.tokenizer.apply_chat_template([*QUESTION, message], tokenize=False)
    ids = endpoint.turn(whole.partition("[/INST]")[2], ends=False)
    endpoint.begin(ids, ids)
    assert essence(endpoint.say()) == essence(message)
    assert essence(gather(endpoint.chat(stream=True))) == essence(message)


MALFORMED = ['{"name": "weather", ', "[1]", '{"arguments": {}}', "世界"] + [
    json.dumps({"name": "weather", "arguments": given}) for given in ("Oslo", "[1]", ["Oslo"], 7)
]


@pytest.mark.parametrize("call", MALFORMED)
def test_a_malformed_call_stays_text(endpoint, call):
    endpoint.open("qwen2_5")
    text = f"Well\n{hermes({})}\n<tool_call>{call}</tool_call>"
    endpoint.begin(*[endpoint.turn(text)] * 3)
    choice = endpoint.chat().choices[0]
    assert (choice.message.content, choice.message.tool_calls) == (text, None)
    assert "tool call" in choice.parse_error
    assert gather(endpoint.chat(stream=True))["content"] == text
    assert endpoint.say(tools=openai.omit)["content"] == text


def trl_episode(endpoint, turns, limit):
    """Runs the trainer's own loop, with the scripted turns in place of its model."""
    tokenizer, prompt, later = endpoint.tokenizer, endpoint.prompt(), iter(turns[1:])
    keeps_prefix = trl.is_chat_template_prefix_preserving(tokenizer)
    trainer = SimpleNamespace(
        processing_class=tokenizer,
        _tokenizer=tokenizer,
        chat_template=None if keeps_prefix else trl.get_training_chat_template(tokenizer),
        chat_template_kwargs={},
        eos_token_ids=[tokenizer.eos_token_id],
        _is_vlm=False,
        use_vllm=False,
        vllm_mode=None,
        tools=[weather],
        environment_factories=None,
        _sync_tool_dicts=[{"weather": weather}],
        _async_tool_dicts=[{}],
        max_tool_calling_iterations=100,
        max_completion_length=limit,
        model=SimpleNamespace(config=SimpleNamespace(max_position_embeddings=8192)),
        _generate_single_turn=lambda *_, **__: ([next(later)], None, None),
    )
    trainer._get_tool_suffix_ids = MethodType(GRPOTrainer._get_tool_suffix_ids, trainer)
    first = trl.parse_response(tokenizer, turns[0], prefix=prompt, tools=[weather])
    mask, _, ids, *_ = GRPOTrainer._tool_call_loop(
        trainer, [list(QUESTION)], [prompt], [turns[0]], [[first]], None, None, None, {}
    )
    return prompt + ids[0], [0] * len(prompt) + mask[0]


def as_a_harness_returns_it(reply):
    for call in reply["tool_calls"]:
        arguments = json.loads(call["function"]["arguments"])
        call["function"]["arguments"] = json.dumps(arguments, indent=3, sort_keys=True)
    content = (reply["content"] or "").strip()
    return {"role": "assistant", "content": content, "tool_calls": reply["tool_calls"]}


def baton_episode(endpoint, turns, limit):
    endpoint.begin(*turns, max_new_tokens=limit)
    messages = list(QUESTION)
    try:
        while (reply := endpoint.say(messages)).get("tool_calls"):
            messages.append(as_a_harness_returns_it(reply))
            for call in reply["tool_calls"]:
                result = weather(**json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    except openai.BadRequestError as error:
        assert error.code == "context_length_exceeded"
    [branch] = endpoint.end()
    return branch["ids"], branch["trained"]


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_and_mask_are_those_of_trls_tool_loop(endpoint, family):
    endpoint.open(family)
    chance = random.Random(family)
    turns = [endpoint.turn(random_turn(endpoint, chance, calls)) for calls in (1, 2, 1, 0)]
    ids, mask = trl_episode(endpoint, turns, 4000)
    assert sum(mask) == sum(map(len, turns))
    assert baton_episode(endpoint, turns, 4000) == (ids, mask)
    # A result that would overflow is taken back, and a turn that would is cut.
    result = mask[mask.index(1) + len(turns[0]) :].index(1)
    for limit in (len(turns[0]) + result - 1, len(turns[0]) + result + 5):
        assert baton_episode(endpoint, turns, limit) == trl_episode(endpoint, turns, limit)


def trained_ids(branch):
    return [
        token for token, trained in zip(branch["ids"], branch["trained"], strict=True) if trained
    ]


@pytest.mark.parametrize(
    "change", [{"content": "Dry"}, {"reasoning_content": "other"}, {"role": "user"}], ids=str
)
def test_rewritten_history_starts_a_branch(endpoint, change):
    endpoint.open("qwen3")
    turns = [endpoint.turn(text) for text in ("<think>\nhm\n</think>\n\nWet", "Yes", "No")]
    endpoint.begin(*turns)
    reply, more = endpoint.say(), {"role": "user", "content": "Sure?"}
    endpoint.say([*QUESTION, {"role": "assistant", "content": "Wet"}, more])
    endpoint.say(rewritten := [*QUESTION, reply | change, more])
    kept, fresh = endpoint.end()
    between = endpoint.encode("\n<|im_start|>user\nSure?<|im_end|>\n<|im_start|>assistant\n")
    assert kept["ids"] == endpoint.prompt() + turns[0] + between + turns[1]
    assert trained_ids(kept) == turns[0] + turns[1]
    assert kept["messages"][1]["reasoning_content"] == "hm"
    assert fresh["ids"] == endpoint.prompt(rewritten) + turns[2]
    assert trained_ids(fresh) == turns[2]


def test_a_call_id_tells_apart_turns_that_differ_only_in_reasoning(endpoint):
    endpoint.open("qwen3")
    turns = [endpoint.turn(f"<think>{word}</think>{hermes({})}") for word in ("one", "two")]
    for chosen in (0, 1):
        endpoint.begin(*turns, endpoint.turn("Done"))
        reply = as_a_harness_returns_it(endpoint.chat(n=2).choices[chosen].message.to_dict())
        endpoint.say([*QUESTION, reply, {"role": "tool", "content": "wet"}])
        assert trained_ids(endpoint.end()[0]) == turns[chosen] + endpoint.turn("Done")


def test_a_turn_that_was_cut_short_is_closed_for_the_model(endpoint):
    endpoint.open("qwen2_5")
    cut, last = endpoint.turn("It is. Observation:", ends=False), endpoint.turn("Yes")
    endpoint.begin(cut, last)
    reply = gather(endpoint.chat(stop=["Observation:", "is not"], stream=True))
    assert reply["content"] == "It is. "
    endpoint.say([*QUESTION, {"role": "assistant", "content": "It is."}, *QUESTION])
    [branch] = endpoint.end()
    between = "<|im_end|>\n<|im_start|>user\nWill it rain?<|im_end|>\n<|im_start|>assistant\n"
    assert branch["ids"] == endpoint.prompt() + cut + endpoint.encode(between) + last
    assert trained_ids(branch) == cut + last


@pytest.mark.parametrize("family", FAMILIES)
def test_a_required_call_is_begun_for_the_model(endpoint, family):
    endpoint.open(family)
    rest = endpoint.call({"city": "Oslo"}).partition("weather")[2]
    named = {"type": "function", "function": {"name": "weather"}}
    for choice, text in (("required", "weather" + rest), (named, rest)):
        endpoint.begin(endpoint.turn(text))
        reply = endpoint.say(tool_choice=choice)
        assert essence(reply) == ("", "", '[["weather"], [{"city": "Oslo"}]]')
        assert trained_ids(endpoint.end()[0]) == endpoint.turn(text)


def test_an_open_message_is_continued(endpoint):
    endpoint.open("qwen2_5")
    endpoint.begin(endpoint.turn(" rain"), endpoint.turn("Yes"))
    begun = [*QUESTION, {"role": "assistant", "content": "It will"}]
    assert endpoint.say(begun, extra_body={"continue_final_message": True})["content"] == " rain"
    endpoint.say([*QUESTION, {"role": "assistant", "content": "It will rain"}, *QUESTION])
    assert len(endpoint.end()) == 1


@pytest.mark.parametrize("as_ids", [False, True])
def test_raw_feedback_is_appended_as_it_is(endpoint, as_ids):
    endpoint.open("qwen2_5")
    turns = [endpoint.turn("the answer is é"), endpoint.turn("then the other")]
    start, feedback = "<|im_start|>Guess", "\n<|im_start|>user\nHigher<|im_end|>"
    endpoint.begin(*turns)
    options = {"model": "any", "extra_body": {"skip_special_tokens": False}}
    text = endpoint.client.completions.create(prompt=start, **options).choices[0].text
    assert text == "the answer is é<|im_end|>"
    ids = endpoint.encode(start) + turns[0] + endpoint.encode(feedback)
    endpoint.client.completions.create(prompt=ids if as_ids else start + text + feedback, **options)
    [branch] = endpoint.end()
    assert branch["ids"] == ids + turns[1]
    assert trained_ids(branch) == turns[0] + turns[1]


def test_limits_and_the_end_of_an_episode(endpoint):
    endpoint.open("qwen2_5")
    endpoint.begin(*[endpoint.turn("Yes")] * 2, max_turns=1, max_new_tokens=50)
    choice = endpoint.chat().choices[0]
    assert (choice.turns_left, choice.tokens_left) == (0, 46)
    with pytest.raises(openai.BadRequestError, match="no more than 1 turns") as refusal:
        endpoint.chat()
    assert refusal.value.code == "max_turns_exceeded"
    endpoint.chat(extra_headers={"x-stainless-retry-count": "1"})
    with pytest.raises(openai.BadRequestError, match="only the task serve"):
        endpoint.chat(logprobs=True, top_logprobs=1)
    assert len(endpoint.end()) == 1
    with pytest.raises(openai.AuthenticationError, match="episode.* has ended"):
        endpoint.chat()

    endpoint.begin()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(endpoint.chat)
        until(endpoint.held)
        assert endpoint.end() == []
        with pytest.raises(openai.AuthenticationError, match="episode.* has ended"):
            waiting.result()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_has_its_turn_cancelled(endpoint, stream):
    endpoint.open("qwen2_5")
    endpoint.begin(endpoint.turn("Yes"), max_turns=2)  # the second choice is held
    body, url = json.dumps({"messages": QUESTION, "n": 2, "stream": stream}), urlsplit(endpoint.url)
    with socket.create_connection((url.hostname, url.port)) as client:
        client.sendall(
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: here\r\nContent-Length: {len(body)}\r\n"
            f"Authorization: Bearer {endpoint.client.api_key}\r\n\r\n{body}".encode()
        )
        until(endpoint.held)
        assert not stream or client.recv(12) == b"HTTP/1.1 200"
    until(lambda: not endpoint.held())
    endpoint.command(script=[endpoint.turn("No")] * 2)
    endpoint.chat(n=2)
    assert [trained_ids(branch) for branch in endpoint.end()] == [endpoint.turn("No")] * 2


def test_arguments_that_are_spelled_in_a_string_are_read(endpoint):
    endpoint.open("qwen2_5")
    endpoint.begin(endpoint.turn(hermes('{"days": "3"}')))
    assert essence(endpoint.say()) == ("", "", '[["weather"], [{"days": 3}]]')
