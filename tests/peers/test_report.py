"""report.html and the page of `inspect --html`, as a real browser builds them."""

import json
import shutil
import subprocess
from html.parser import HTMLParser

import baton
import pytest
import tool_model

BROWSER = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium")

FIXTURES = baton.SOURCE / "tests" / "fixtures"
MARKUP = "</script><!--<b id=x>&lt; @DATA@"


class Page(HTMLParser):
    """The elements that the browser ends up with, each with its own text."""

    def __init__(self, output_dir, name="report.html"):
        super().__init__()
        self.elements, self.open = [], None
        command = [BROWSER, "--headless", "--no-sandbox", "--disable-background-networking"]
        command += [f"--user-data-dir={output_dir / 'browser'}", "--dump-dom"]
        command += [(output_dir / name).as_uri()]
        self.feed(subprocess.run(command, capture_output=True, timeout=120).stdout.decode())

    def handle_starttag(self, tag, attributes):
        self.open = dict(attributes) | {"tag": tag, "text": ""}
        self.elements.append(self.open)

    def handle_endtag(self, tag):
        self.open = None

    def handle_data(self, data):
        if self.open:
            self.open["text"] += data

    def values(self, key, **wanted):
        return [e[key] for e in self.elements if key in e and wanted.items() <= e.items()]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    (folder / "prompts.jsonl").write_text(json.dumps({"prompt": MARKUP}) + "\n")
    output_dir = baton.run(
        folder / "run",
        task="grpo",
        model=FIXTURES / "models" / "llama",
        data={"train": "prompts.jsonl", "eval": "prompts.jsonl", "chat": False},
        rewards=[
            {"builtin": "regex", "pattern": "^never$", "name": MARKUP},
            {"builtin": "regex", "pattern": "a"},
        ],
        generation={"max_new_tokens": 8},
        training={"steps": 12, "batch_size": 1},
    )
    return output_dir, Page(output_dir)


def test_every_section_is_drawn(run):
    _, page = run
    sections = page.values("id", tag="section")
    assert sections == ["warnings", "curves", "time", "evaluation", "samples", "job"]
    curves = page.values("data-curve")
    assert {"reward", f"rewards/{MARKUP}", "entropy", "loss"} <= set(curves)
    assert curves.index("grad_norm") < curves.index("loss"), "it is among the curves in the open"
    assert not {"kl", "kl_coef", "value_loss"} & set(curves), "the job has no reference or critic"
    lines = page.values("points")
    assert len(lines[0].split()) == 12 and not any("NaN" in line for line in lines)


def test_early_and_late_samples_are_side_by_side(run):
    output_dir, page = run
    samples = baton.read_lines(output_dir / "samples.jsonl")
    pairs = zip(samples[:4], samples[-4:], strict=True)
    expected = [sample["completion"] for pair in pairs for sample in pair]
    assert page.values("text", **{"class": "completion"}) == expected


def test_the_jobs_text_stays_text(run):
    _, page = run
    assert page.values("text", **{"class": "prompt"}) == [MARKUP] * 8
    assert any(f'"{MARKUP}" never varies' in text for text in page.values("text", tag="h3"))
    assert not page.values("tag", tag="b")


def test_the_page_refers_to_nothing_else(run):
    _, page = run
    assert not page.values("src") and not page.values("href")
    assert any("default-src 'none'" in policy for policy in page.values("content", tag="meta"))


def test_a_job_of_one_step_has_samples_and_no_curves(tmp_path):
    output_dir = baton.run(
        tmp_path / "run",
        task="generate",
        model=FIXTURES / "models" / "llama",
        data={"train": FIXTURES / "jobs" / "prompts.jsonl", "chat": False},
        generation={"max_new_tokens": 4, "ignore_eos": True},
    )
    assert Page(output_dir).values("id", tag="section") == ["time", "samples", "job"]


def test_runs_are_overlaid_and_their_text_stays_text(run, tmp_path):
    first, _ = run
    second = baton.run(
        tmp_path / "<b id=x>",
        task="grpo",
        model=FIXTURES / "models" / "llama",
        data={"train": first.parent / "prompts.jsonl", "chat": False},
        rewards=[{"builtin": "regex", "pattern": "a", "name": "other"}],
        generation={"max_new_tokens": 8},
        algorithm={"kl_coef": 0.1},
        training={"steps": 5, "batch_size": 1},
    )
    command = [baton.BUILD / "tools" / "inspect", first, second, "--html", tmp_path / "both.html"]
    subprocess.run(command, check=True, capture_output=True)
    page = Page(tmp_path, "both.html")
    assert page.values("id", tag="section") == ["keys", "curves", "results"]

    points = {}  # by curve: the number on each of its lines
    for element in page.elements:
        if "data-curve" in element:
            lines = points[element["data-curve"]] = []
        if element.get("class") == "smooth":
            assert "NaN" not in element["points"]
            lines.append(len(element["points"].split()))
    assert points["reward"] == points["grad_norm"] == [12, 5]
    assert points["kl"] == [5] and points["eval/reward"] == [2] and "value_loss" not in points

    cells = page.values("text", tag="td")
    assert cells[cells.index("algorithm.kl_coef") :][:3] == ["algorithm.kl_coef", "0.0", "0.1"]
    assert cells[cells.index("rewards.0.name") :][:3] == ["rewards.0.name", MARKUP, "other"]
    assert str(second) in page.values("text", tag="span")
    assert not page.values("tag", tag="b") and not page.values("src") and not page.values("href")


def test_a_conversation_has_its_trained_tokens_marked_and_its_tools_output_as_text(tmp_path):
    tool_model.write_model(tmp_path / "model", [tool_model.call("fetch")], end_weight=0.5)
    tool_model.write(tmp_path / "web.py", f'def fetch():\n    "Fetches."\n    return {MARKUP!r}')
    tools, rewards = [{"python": "web.py:fetch"}], [{"builtin": "length"}]
    job = tool_model.Job(tmp_path, tools=tools, rewards=rewards, training={"steps": 1}).run()
    page = Page(job.output)
    spans = [span for line in job.lines("samples")[:4] for span in line["spans"]]
    assert page.values("text", tag="mark") == [span["text"] for span in spans if span["trained"]]
    results = [span["text"] for span in spans if not span["trained"]]
    assert results and all(MARKUP in text for text in results)
    assert set(results) <= set(page.values("text", tag="span")) and not page.values("tag", id="x")
