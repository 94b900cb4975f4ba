"""Times whole steps of Baton and of its peers, and prints the medians of those after the first."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmark import engine
from benchmark.peers import PEERS, Peer
from benchmark.shapes import Config
from benchmark.workloads import WORKLOADS, Seconds

USUAL_PEERS = ["vllm", "trl"]


def parse_arguments() -> argparse.Namespace:
    usual = [name for name, workload in WORKLOADS.items() if workload.floor]
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=usual)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=USUAL_PEERS)
    parser.add_argument("--steps", type=int, default=4, help="the first of which is not counted")
    engine.add_arguments(parser)
    return parser.parse_args()


def medians(steps: list[Seconds]) -> Seconds:
    counted = steps[1:] or steps
    return {phase: statistics.median(step[phase] for step in counted) for phase in counted[0]}


def print_rate(lines: list[Config]) -> None:
    """From sums over every step, since one may draw the samples of the next."""
    tokens = sum(line["samples"] * line["completion_tokens"] for line in lines)
    seconds = sum(line["seconds"]["total"] for line in lines)
    print(f"  {'':15}{seconds:7.3f} s  in all, {tokens / seconds:,.0f} new tokens a second")


def print_row(name: str, seconds: Seconds, part: str, remark: str) -> None:
    others = [f"{key} {value:.3f}" for key, value in seconds.items() if key != part and value]
    print(f"  {name:15}{seconds[part]:7.3f} s  {remark:30}{', '.join(others)}", flush=True)


def run_baton(name: str, steps: int, command: list[str]) -> Seconds:
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as folder:
        lines = engine.run_steps(workload, steps, Path(folder), command)
    seconds = medians([line["seconds"] for line in lines])
    if workload.floor:
        remark = f"floor is {workload.floor / seconds['total']:.0%} of it"
    else:
        remark = f"{lines[-1]['tokens']:,} tokens"
    print_row(name, seconds, "total", remark)
    if workload.stop and workload.task != "generate":
        print_rate(lines)
    return seconds


def run_peer(peer: Peer, steps: int, baton: dict[str, Seconds]) -> None:
    part = peer.compared
    for name, times in peer.time_steps(list(baton), steps):
        seconds = medians(times)
        ratio = seconds[part] / baton[name][part]
        print_row(name, seconds, part, f"{ratio:.2f} times Baton's {part}")


def main() -> None:
    arguments = parse_arguments()
    command = engine.command_of(arguments)
    print("Baton", flush=True)
    baton = {name: run_baton(name, arguments.steps, command) for name in arguments.workloads}
    for name in arguments.peers:
        print(name, flush=True)
        run_peer(PEERS[name], arguments.steps, baton)


if __name__ == "__main__":
    main()
