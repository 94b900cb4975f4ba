"""The task `serve`, through the openai client and against transformers."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import openai
import pytest
import torch
from baton import BUILD, SOURCE, read_lines, run, until
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, MinPLogitsWarper, Qwen3Config

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # completions.create
FIXTURES = SOURCE / "tests" / "fixtures"
TEMPLATE = """\
{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}
{%- for call in m.tool_calls or [] %}<tool_call>{"name": "{{ call.function.name }}", "arguments": \
{{ call.function.arguments | tojson }}}</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 0.1}}}
LESSON = [
    {"role": "user", "content": "Sum?"},
    {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [CALL]},
    {"role": "tool", "content": "2.1"},
    {"role": "assistant", "content": "Voilà 世界: 2.1"},
]
TEXTS = ["The quick brown fox jumps over the lazy dog, and then " * 4, "é 世界 7", "a"]


class Server:
    def __init__(self, folder, **config):
        self.folder, self.log = folder, folder.with_suffix(".log")
        config = {"task": "serve", "device": "cpu", "serve": {"listen": "127.0.0.1:0"}} | config
        path = folder.with_suffix(".json")
        path.write_text(json.dumps(config | {"output_dir": folder}, default=str))
        with self.log.open("w") as log:
            command = [BUILD / "coordinator" / "coordinator", "--config", path]
            self.process = subprocess.Popen(command, stderr=log, start_new_session=True)

    def connect(self):
        path = self.folder / "endpoint.json"
        until(lambda: path.exists() or self.process.poll() is not None)
        assert path.exists(), self.log.read_text()
        assert path.stat().st_mode & 0o777 == 0o600
        self.endpoint = json.loads(path.read_text())
        self.options = {key: self.endpoint[key] for key in ("base_url", "api_key")}
        self.client = openai.OpenAI(**self.options, max_retries=0)

    def complete(self, prompt, **options):
        return self.client.completions.create(model="any", prompt=prompt, **options)

    def chat(self, messages, **options):
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def events(self, name):
        return [e for e in read_lines(self.folder / "events.jsonl") if e["event"] == name]

    def kill(self, name, number=signal.SIGKILL):
        state = subprocess.check_output([BUILD / "tools" / "inspect", self.folder, "--json"])
        [pid] = [each["pid"] for each in json.loads(state)["processes"] if each["name"] == name]
        os.kill(pid, number)


@contextmanager
def serving(folder, **config):
    server = Server(folder, **config)
    try:
        server.connect()
        yield server
    finally:
        server.process.terminate()
        status = server.process.wait(120)
    assert status == 0, server.log.read_text()
    assert not (folder / "endpoint.json").exists()


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A job that has taught a small model one conversation by heart."""
    root = tmp_path_factory.mktemp("taught")
    start = shutil.copytree(FIXTURES / "text" / "tokenizers" / "qwen2", root / "start")
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    Qwen3Config(vocab_size=760, max_position_embeddings=512, **sizes, **heads).save_pretrained(
        start
    )
    (root / "rows.jsonl").write_text(json.dumps({"messages": LESSON, "tools": TOOLS}))
    return run(
        root / "sft",
        task="sft",
        model={
            "path": start,
            "init": "random",
            "chat_template": TEMPLATE,
            "eos_token": "<|im_end|>",
        },
        data={"train": root / "rows.jsonl"},
        training={"steps": 120, "batch_size": 1, "learning_rate": 5e-3},
    )


@pytest.fixture(scope="module")
def server(taught):
    with serving(taught.with_name("serve"), model=taught / "final") as server:
        yield server


def test_a_conversation_with_a_tool(server, taught):
    [model] = server.client.models.list()
    assert (model.id, model.max_model_len) == (server.endpoint["model"], 512)
    options = {"tools": TOOLS, "temperature": 0}
    first = server.chat(LESSON[:1], **options, extra_body={"return_token_ids": True})
    message = first.choices[0].message
    assert (message.content, message.reasoning_content) == (None, "Hm")
    assert first.choices[0].finish_reason == "tool_calls"
    assert message.tool_calls[0].function.arguments == '{"a": 2, "b": 0.1}'
    tokenizer = AutoTokenizer.from_pretrained(taught / "final")
    ids = tokenizer.apply_chat_template(LESSON[:2], tools=TOOLS, return_dict=False)
    assert first.prompt_token_ids + first.choices[0].token_ids == ids[:-1]
    assert first.usage.total_tokens == len(ids) - 1

    streamed = server.client.chat.completions.stream
    with streamed(model="any", messages=LESSON[:1], **options, tool_choice="auto") as stream:
        for _ in stream:
            pass
        [call] = stream.current_completion_snapshot.choices[0].message.tool_calls
    assert call.function.arguments == message.tool_calls[0].function.arguments

    messages = [LESSON[0], message, LESSON[2] | {"tool_call_id": call.id}]
    usage = {"include_usage": True}
    *chunks, last = server.chat(messages, **options, stream=True, stream_options=usage)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == LESSON[3]["content"]
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert last.usage.prompt_tokens_details.cached_tokens > 0
    assert server.chat(messages, **options, stop="世").choices[0].message.content == "Voilà "


def assert_scores_match(server, model, tokenizer):
    prompts = [tokenizer.encode(text) for text in TEXTS]
    options = {"max_tokens": 3, "temperature": 0, "echo": True, "logprobs": 1}
    reply = server.complete(prompts, **options, extra_body={"return_token_ids": True})
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        ids = torch.tensor(prompt + choice.token_ids)
        with torch.no_grad():
            logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1)
        assert logprobs[len(prompt) - 1 :].argmax(-1).tolist() == choice.token_ids
        assert choice.text == tokenizer.decode(prompt) + tokenizer.decode(choice.token_ids, True)
        first, *given = choice.logprobs.token_logprobs
        assert first is None
        assert given == pytest.approx(logprobs.gather(1, ids[1:, None])[:, 0].tolist(), abs=1e-4)
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        assert best == pytest.approx(logprobs.max(-1).values.tolist(), abs=1e-4)
        # lm-evaluation-harness tells a greedy token by this equality.
        greedy = [one == other for one, other in zip(given, best, strict=True)]
        assert greedy == (logprobs.argmax(-1) == ids[1:]).tolist()
    alone = server.complete(prompts[2], max_tokens=0, echo=True, logprobs=0).choices[0]
    assert alone.logprobs.token_logprobs == [None]


def test_log_probs_are_those_of_transformers(server, taught):
    final = taught / "final"
    model = AutoModelForCausalLM.from_pretrained(final)
    assert_scores_match(server, model, AutoTokenizer.from_pretrained(final))


@pytest.mark.parametrize("form", ["adapter", "checkpoint"])
def test_lora_on_two_ranks(taught, tmp_path, form):
    tuned, final = taught.with_name("lora"), taught / "final"
    (rows := taught.with_name("texts.jsonl")).write_text(json.dumps({"text": TEXTS[0]}))
    training = {"steps": 4, "batch_size": 1, "learning_rate": 1e-2}
    base = {"path": final, "lora": {"rank": 4}}
    run(
        tuned,
        task="sft",
        model=base,
        data={"train": rows},
        training=training,
        checkpoint={"every": 4},
    )
    adapter = tuned / "final-adapter"
    given = {
        "adapter": {"path": final, "adapter": adapter},
        "checkpoint": tuned / "checkpoints/step-4",
    }
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(final), adapter)
    with serving(tmp_path / "serve", model=given[form], ranks_per_node=2) as server:
        assert_scores_match(server, model, AutoTokenizer.from_pretrained(final))


def sample_all(server, count, meanwhile=lambda: None):
    """The texts of so many streams at once, each with its own seed."""

    async def sample(client, seed):
        options = {"seed": seed, "temperature": 3, "max_tokens": 24, "stream": True}
        stream = await client.completions.create(model="any", prompt="The", **options)
        if seed == 0:
            meanwhile()
        return "".join([chunk.choices[0].text async for chunk in stream])

    async def main():
        async with openai.AsyncOpenAI(**server.options, max_retries=0, timeout=60) as client:
            return await asyncio.gather(*(sample(client, seed) for seed in range(count)))

    return asyncio.run(main())


def test_min_p_keeps_the_tokens_that_transformers_keeps(server, taught):
    model = AutoModelForCausalLM.from_pretrained(taught / "final")
    scores = model(torch.tensor([[5, 6]])).logits[:, -1].detach() / 3
    chances = scores[0].softmax(0).sort(descending=True).values
    min_p = float((chances[3] + chances[4]) / 2 / chances[0])
    kept = MinPLogitsWarper(min_p)(None, scores)[0].isfinite().nonzero().flatten().tolist()
    body = {"min_p": min_p, "return_token_ids": True}
    reply = server.complete([5, 6], n=128, seed=0, temperature=3, max_tokens=1, extra_body=body)
    assert {choice.token_ids[0] for choice in reply.choices} == set(kept) and len(kept) == 4


def test_many_clients_get_what_each_would_alone(server, taught):
    tokenizer = AutoTokenizer.from_pretrained(taught / "final")
    scored = lambda: server.complete(TEXTS, max_tokens=0, echo=True, logprobs=0)  # noqa: E731
    texts = sample_all(server, 256, meanwhile=scored)
    assert len(set(texts)) > 250
    for seed in range(0, 256, 16):
        options = {"seed": seed, "temperature": 3, "max_tokens": 24}
        [choice] = server.complete("The", **options, extra_body={"return_token_ids": True}).choices
        assert texts[seed] == choice.text == tokenizer.decode(choice.token_ids, True)


def test_workers_come_and_go(server, taught, tmp_path):
    expected = sample_all(server, 64)
    patient = {"timeout_seconds": 600}
    with serving(tmp_path / "serve", model=taught / "final", cluster=patient) as other:
        assert sample_all(other, 64, meanwhile=lambda: other.kill("gend.0")) == expected

        command = [BUILD / "gend" / "gend", "--attach", other.folder]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as attached:
            try:
                until(lambda: "gend.1" in [event["process"] for event in other.events("join")])
                other.kill("gend.0", signal.SIGSTOP)  # so that the attachment does it all
                assert sample_all(other, 16) == expected[:16]
                other.kill("gend.0", signal.SIGCONT)
                assert len(other.events("restart")) == 1
                assert sample_all(other, 64, meanwhile=attached.kill) == expected
            finally:
                attached.kill()

        endpoint = other.endpoint
        other.kill("shardd.0")
        until(lambda: other.log.read_text().count("with the key in") == 2)
        other.connect()
        assert other.endpoint == endpoint
        assert sample_all(other, 8) == expected[:8]
    with serving(tmp_path / "serve", model=taught / "final") as again:
        assert again.endpoint["api_key"] != endpoint["api_key"]


def test_ctrl_c_tells_the_clients_that_are_waiting(taught, tmp_path):
    with serving(tmp_path / "serve", model=taught / "final") as server:
        endless = {"n": 256, "stream": True, "extra_body": {"ignore_eos": True}}
        stream = server.complete("The", **endless)
        next(stream)
        os.killpg(server.process.pid, signal.SIGINT)
        with pytest.raises(openai.APIError, match="the server is stopping"):
            list(stream)
        server.process.wait(120)


def test_a_request_that_comes_as_the_server_stops_is_not_blamed_on_its_key(taught, tmp_path):
    with serving(tmp_path / "serve", model=taught / "final") as server:
        url = urlsplit(server.endpoint["base_url"])
        connection = HTTPConnection(url.hostname, url.port)
        headers = {"Authorization": f"Bearer {server.endpoint['api_key']}"}
        connection.request("GET", f"{url.path}/models", headers=headers)
        connection.getresponse().read()
        server.process.send_signal(signal.SIGSTOP)
        os.waitpid(server.process.pid, os.WUNTRACED)
        body = json.dumps({"prompt": "The", "n": 256, "ignore_eos": True})
        connection.request("POST", f"{url.path}/completions", body, headers)
        server.process.terminate()
        server.process.send_signal(signal.SIGCONT)
        assert connection.getresponse().status == 503
        connection.close()
        server.process.wait(120)


def post(server, body, path="/chat/completions", method="POST", **headers):
    url = urlsplit(server.endpoint["base_url"])
    connection = HTTPConnection(url.hostname, url.port)
    headers = {"Authorization": f"Bearer {server.endpoint['api_key']}"} | headers
    body = json.dumps({"messages": LESSON[:1]} | body) if isinstance(body, dict) else body
    connection.request(method, url.path + path, body, headers)
    response = connection.getresponse()
    error = json.load(response)["error"]
    connection.close()
    assert set(error) == {"message", "type", "param", "code"}
    return f"{response.status} {error['code']} {error['param']}: {error['message']}"


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


def test_a_bad_request_gets_its_cause(server):
    text = {"path": "/completions"}
    cases = [
        ({}, {"Authorization": "Bearer wrong"}, "401 invalid_api_key"),
        ({}, {"Authorization": ""}, "401 invalid_api_key"),
        (None, {"path": "/models", "method": "GET", "Authorization": ""}, "401"),
        ({}, {"path": "/embeddings%ff"}, "404 unknown_url"),
        (None, {"method": "GET"}, "405"),
        (b"", {}, "400 None None: the body is not valid JSON"),
        (b'{"messages": "\xff"}', {}, "400 None None: the body is not valid JSON"),
        (b"[" * 100000, {}, "400 None None: the body is not valid JSON"),
        (b"[]", {}, "must be a JSON object"),
        (None, {"Content-Length": str(100 << 20)}, "413 request_too_large"),
        (iter([b" " * (1 << 20)] * 17), {}, "413 request_too_large"),
        ({"messages": []}, {}, "400 None messages"),
        (user([{"type": "image_url", "image_url": {"url": "x"}}]), {}, "takes no images"),
        (user("a " * 600), {}, "400 context_length_exceeded None: this model's maximum context"),
        (user("a" * (8 << 20)), {}, "400 context_length_exceeded"),
        ({"max_tokens": 510}, {}, "400 context_length_exceeded"),
        ({"temperature": "hot"}, {}, "400 None temperature"),
        ({"min_p": 1.5}, {}, "400 None min_p"),
        ({"frequency_penalty": 0.5}, {}, "frequency_penalty is not supported, except as 0"),
        ({"response_format": {"type": "json_object"}}, {}, "400 None response_format"),
        ({"logprobs": True, "top_logprobs": 5}, {}, "400 None top_logprobs"),
        ({"typo": 1}, {}, "400 None typo: the parameter typo is not supported"),
        ({"tools": [{"type": "web_search"}]}, {}, "400 None tools"),
        ({"tool_choice": "required"}, {}, "its tool among the tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, {}, "among the tools"),
        ({"stop": [1]}, {}, "400 None stop"),
        (b'{"prompt": [760]}', text, "the prompt has the token 760"),
        (b'{"prompt": ["a", ""]}', text, "the prompt is empty"),
        (b'{"prompt": [1, "a"]}', text, "400 None prompt"),
        (b'{"prompt": "a", "max_tokens": 0}', text, "400 None max_tokens"),
    ]
    for body, options, expected in cases:
        assert expected in post(server, body, **options)
    neutral = {"frequency_penalty": 0, "logit_bias": {}, "stop": None, "user": "me"}
    assert len(server.chat(LESSON[:1], n=3, max_tokens=1, **neutral).choices) == 3


def test_a_job_that_cannot_serve_says_so_before_it_starts(taught, tmp_path):
    final = taught / "final"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = [
            ({"serve": {"listen": f"127.0.0.1:{taken.getsockname()[1]}"}}, "already in use"),
            ({"serve": {"listen": "8000"}}, "not an address with a port"),
            ({"generation": {"max_total_tokens": 513}}, "only 512 positions"),
            ({"model": {"path": final, "response_template": {"fields": {}}}}, "response_template"),
        ]
        for config, cause in cases:
            server = Server(tmp_path / "serve", **{"model": final} | config)
            assert server.process.wait(120) == 2
            assert cause in server.log.read_text()
