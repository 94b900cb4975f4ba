"""Makes conversations at random, and spells them in the ways that data files do.

Every piece of text is a word of its own, such as "wd12x", so a test can look for it in the tokens.
"""

import json
import re
from dataclasses import dataclass, field

WORD = re.compile(r"wd\d+x")
SURROUNDINGS = ["{}", "{}", "{}.", " {}\n", 'é "{}" 世界', "<b>{}</b>\n\n- 5", "7 {} {{{{ x }}}}"]


@dataclass
class Turn:
    role: str
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # of (id, name, arguments)
    answers: tuple = ()  # the call that a tool's result belongs to
    trained: bool = True
    blank: str | None = ""  # the content beside calls, where there is no text
    unusual: bool = False  # spelt so that a template may rightly write it otherwise

    def words(self):
        """Each word of the turn, with the part that it is in."""
        calls = json.dumps([call[1:] for call in self.calls])
        text = "text beside the tool calls" if self.calls else "text"
        parts = {text: self.text, "reasoning": self.reasoning, "tool call": calls}
        return {word: part for part, said in parts.items() for word in WORD.findall(said)}


class Maker:
    def __init__(self, random):
        self.random = random
        self.count = 0

    def chance(self, share):
        return self.random.random() < share

    def word(self):
        self.count += 1
        return f"wd{self.count}x"

    def text(self):
        return self.random.choice(SURROUNDINGS).format(self.word())

    def assistant(self, thinks, **parts):
        reasoning = self.word() if thinks and self.chance(0.8) else ""
        return Turn("assistant", reasoning=reasoning, trained=self.chance(0.85), **parts)

    def call(self):
        return f"id{self.count:07}", self.word(), {"key": self.word(), "count": 2}

    def conversation(self):
        thinks, calls = self.chance(0.5), self.chance(0.4)
        turns = [Turn("system", self.text())] if self.chance(0.4) else []
        for _ in range(self.random.randint(1, 3)):
            turns.append(Turn("user", self.text()))
            while calls and self.chance(0.5):
                made = [self.call() for _ in range(2 if self.chance(0.2) else 1)]
                text = self.text() if self.chance(0.2) else ""
                turns.append(self.assistant(thinks, calls=made, text=text))
                turns += [Turn("tool", self.text(), answers=call) for call in made]
            turns.append(self.assistant(thinks, text=self.text()))
        turns[-1].trained = True
        return turns

    def content(self, text):
        style = self.random.choice(["string", "string", "part", "parts"])
        if style == "string":
            return text
        cut = WORD.search(text).start() if style == "parts" else 0
        return [{"type": "text", "text": part} for part in (text[:cut], text[cut:]) if part]

    def tool_call(self, call):
        function = {"name": call[1], "arguments": self.maybe_json(call[2], 0.5)}
        if self.chance(0.2):
            return {"id": call[0], **function}
        return {"id": call[0], "type": "function", "function": function}

    def maybe_json(self, value, share=0.15):
        return json.dumps(value) if self.chance(share) else value

    def openai(self, turn):
        names = {"system": ["system", "developer"], "tool": ["tool", "tool", "function"]}
        message = {"role": self.random.choice(names.get(turn.role, [turn.role]))}
        if turn.text:
            message["content"] = self.content(turn.text)
            turn.unusual = isinstance(message["content"], list) and len(message["content"]) > 1
        elif self.chance(0.7):
            message["content"] = self.random.choice(["", None])
        if not turn.text and message.get("content") is None:
            turn.blank = None
        if turn.calls:
            message["tool_calls"] = self.maybe_json([self.tool_call(call) for call in turn.calls])
        elif self.chance(0.2):
            message["tool_calls"] = self.random.choice([None, []])
        if turn.answers:
            message |= {"tool_call_id": turn.answers[0], "name": turn.answers[1]}
        place = self.random.choice(["reasoning_content", "reasoning", "thinking", "tags", "part"])
        if turn.reasoning and place == "tags":
            message["content"], turn.unusual = with_thought(turn), True
        elif turn.reasoning and place == "part":
            thought = {"type": "thinking", "thinking": turn.reasoning}
            message["content"] = [thought] + [{"type": "text", "text": turn.text}] * bool(turn.text)
            turn.blank = None
        elif turn.reasoning:
            message[place] = turn.reasoning
        if not turn.trained:
            message |= self.random.choice([{"weight": 0}, {"weight": 0.0}, {"training": False}])
        return message

    def row(self, turns):
        """A row for `sft`."""
        row = {}
        if schemas := tools(turns):
            row["tools"] = self.maybe_json(schemas, 0.5)
        if turns[0].role == "system" and self.chance(0.3):
            row["system"], turns = turns[0].text, turns[1:]
        if self.chance(0.25) and not any(turn.calls and turn.text for turn in turns):
            return row | {"conversations": self.maybe_json([share_gpt(turn) for turn in turns])}
        return row | {"messages": self.maybe_json([self.openai(turn) for turn in turns])}


def with_thought(turn):
    return f"<think>\n{turn.reasoning}\n</think>\n\n{turn.text}" if turn.reasoning else turn.text


def share_gpt(turn):
    names = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}
    message = {"from": names[turn.role], "value": with_thought(turn)}
    turn.unusual = bool(turn.reasoning or turn.calls)  # its calls have no ids
    if turn.calls:
        calls = [{"name": name, "arguments": arguments} for _, name, arguments in turn.calls]
        message["from"] = "function_call"
        message["value"] += json.dumps(calls if len(calls) > 1 else calls[0])
    return message if turn.trained else message | {"weight": 0}


def tools(turns):
    """The schema of the first call's function, if there is a call."""
    names = [call[1] for turn in turns for call in turn.calls][:1]
    properties = {"key": {"type": "string", "description": "Which."}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    schemas = [{"name": name, "description": "Finds.", "parameters": parameters} for name in names]
    return [{"type": "function", "function": schema} for schema in schemas] or None


def usual(turn):
    """The turn as transformers documents it."""
    message = {"role": turn.role, "content": turn.text or turn.blank}
    if message["content"] is None:
        del message["content"]
    if turn.reasoning:
        message["reasoning_content"] = turn.reasoning
    if turn.answers:
        message |= {"tool_call_id": turn.answers[0], "name": turn.answers[1]}
    for id, name, arguments in turn.calls:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        message.setdefault("tool_calls", []).append(call)
    return message
