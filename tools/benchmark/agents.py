"""Times episodes beside one turn of their length, and `serve` beside `generate`."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from benchmark import client, engine
from benchmark.shapes import Config
from benchmark.workloads import WORKLOADS, Workload

TURNS = 8
STEPS = 2  # the last is timed; the first starts the processes and records the graphs
TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] + message.content + '</s>' }}{% endfor %}"
    "{% if add_generation_prompt %}a{% endif %}"
)
TEMPLATE_TOKENS = 3  # round a prompt; a result has one more, which ends the turn before it
RESULT_TOKENS = len(client.RESULT) + TEMPLATE_TOKENS + 1


def episodes_job(workload: Workload, folder: Path, tool_seconds: float) -> Config:
    """The workload's new tokens are drawn in `TURNS` turns, with a tool's result between them."""
    job = engine.job_for(workload, folder, STEPS)
    (folder / "template.jinja").write_text(TEMPLATE)
    settings = {
        "turns": TURNS,
        "turn_tokens": workload.new_tokens // TURNS,
        "tool_seconds": tool_seconds,
        "waits_file": str(folder / "waits"),
    }
    rows = [
        {"prompt": [{"role": "user", "content": text[TEMPLATE_TOKENS:]}]} | settings
        for step in range(STEPS)
        for text in workload.texts(step, ended=False)
    ]
    Path(job["data"]["train"]).write_text("".join(json.dumps(row) + "\n" for row in rows))
    job["model"]["chat_template"] = str(folder / "template.jinja")
    job["generation"] |= {"max_new_tokens": total_tokens(workload), "max_turns": TURNS}
    job["agent"] = {"python": f"{client.__file__}:agent"}
    job["episodes"] = {"interpreter": sys.executable}
    del job["rewards"]
    return job


def total_tokens(workload: Workload) -> int:
    return workload.new_tokens + (TURNS - 1) * RESULT_TOKENS


def time_episodes(
    workload: Workload, tool_seconds: float, command: list[str]
) -> tuple[float, float]:
    """Returns the seconds of generation, and the longest that one episode waited for its tools."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = episodes_job(workload, folder, tool_seconds)
        line = engine.run_job(job, folder / "job", command)[-1]
        waits = (folder / "waits").read_text().split()[-line["samples"] :]
    whole = {"turns": TURNS, "branches": 1, "failed_episodes": 0, "logprob_gap": 0}
    if any(line[key] != value for key, value in whole.items()):
        sys.exit(f"error: the episodes are not those that were asked for: {line}")
    return line["seconds"]["generate"], max(map(float, waits))


def time_generation(workload: Workload, command: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        lines = engine.run_steps(workload, STEPS, Path(folder), command)
    return float(lines[-1]["seconds"]["generate"])


def time_clients(workload: Workload, endpoint: Config, step: int) -> float:
    def ask(prompt_ids: list[int]) -> int:
        address = endpoint["base_url"], endpoint["api_key"]
        return client.stream(*address, prompt_ids, workload.new_tokens)

    prompts = workload.prompt_ids(step)
    started = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as clients:
        workload.check_lengths(list(clients.map(ask, prompts)))
    return time.perf_counter() - started


def time_server(workload: Workload, command: list[str]) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = engine.job_for(workload, folder, 1)
        del job["data"], job["generation"]["samples_per_prompt"]
        job |= {"task": "serve", "output_dir": "job", "serve": {"listen": "127.0.0.1:0"}}
        (folder / "run.json").write_text(json.dumps(job))
        ready = folder / "job" / "endpoint.json"
        arguments = [*command, "--config", str(folder / "run.json")]
        with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as server:
            try:
                while not ready.exists():
                    if server.poll() is not None:
                        sys.exit(server.communicate()[1])
                    time.sleep(0.05)
                endpoint = json.loads(ready.read_text())
                return [time_clients(workload, endpoint, step) for step in range(STEPS)][-1]
            finally:
                server.terminate()


def compare_turns(workload: Workload, command: list[str]) -> None:
    single = time_generation(replace(workload, new_tokens=total_tokens(workload)), command)
    print(f"one turn            {single:7.3f} s", flush=True)
    instant, _ = time_episodes(workload, 0, command)
    print(f"instant tools       {instant:7.3f} s  {instant / single:.2f} times that", flush=True)
    slow, longest = time_episodes(workload, 1, command)
    print(f"tools of up to 1 s  {slow:7.3f} s  one episode waited {longest:.3f} s", flush=True)


def compare_serving(workload: Workload, command: list[str]) -> None:
    """Each client has a prompt of its own."""
    workload = replace(
        workload, task="generate", prompts=workload.prompts * workload.group, group=1
    )
    batch = time_generation(workload, command)
    print(f"generate            {batch:7.3f} s", flush=True)
    served = time_server(workload, command)
    print(f"serve, streaming    {served:7.3f} s  {batch / served:.0%} of its rate", flush=True)


COMPARISONS = {"turns": compare_turns, "serve": compare_serving}


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/bench-agents", description=__doc__)
    parser.add_argument("--compare", nargs="+", choices=COMPARISONS, default=list(COMPARISONS))
    parser.add_argument("--workload", choices=WORKLOADS, default="grpo-1.5b")
    engine.add_arguments(parser)
    arguments = parser.parse_args()
    for name in arguments.compare:
        COMPARISONS[name](WORKLOADS[arguments.workload], engine.command_of(arguments))


if __name__ == "__main__":
    main()
