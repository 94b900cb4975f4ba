"""Times whole steps of Baton and of its peers, and prints the medians of those after the first."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmark import engine
from benchmark.peers import PEERS
from benchmark.shapes import Config
from benchmark.workloads import WORKLOADS, Seconds, Workload

USUAL_PEERS = ["transformers", "graphed"]  # which need only PyTorch and transformers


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
    """From sums, since steps differ in length when samples do, or when they outlast a step."""
    counted = lines[1:] or lines
    tokens = sum(line["samples"] * line["completion_tokens"] for line in counted)
    seconds = sum(line["seconds"]["total"] for line in counted)
    print(f"  {'':13}{seconds:7.3f} s  in all, {tokens / seconds:,.0f} new tokens a second")


def print_row(name: str, seconds: Seconds, part: str, remark: str) -> None:
    others = [f"{key} {value:.3f}" for key, value in seconds.items() if key != part and value]
    print(f"  {name:13}{seconds[part]:7.3f} s  {remark:30}{', '.join(others)}", flush=True)


def run_peer(name: str, workload: Workload, steps: int, baton: Seconds) -> None:
    part = PEERS[name].compared
    seconds = medians(PEERS[name].time_steps(workload, steps))
    print_row(name, seconds, part, f"{seconds[part] / baton[part]:.2f} times Baton's {part}")


def main() -> None:
    arguments = parse_arguments()
    command = engine.command_of(arguments)
    for name in arguments.workloads:
        workload = WORKLOADS[name]
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            lines = engine.run_steps(workload, arguments.steps, Path(folder), command)
        seconds = medians([line["seconds"] for line in lines])
        if workload.floor:
            remark = f"floor is {workload.floor / seconds['total']:.0%} of it"
        else:
            remark = f"{lines[-1]['tokens']:,} tokens"
        print_row("Baton", seconds, "total", remark)
        if workload.stop and workload.task != "generate":
            print_rate(lines)
        for peer in arguments.peers:
            if PEERS[peer].suits(workload):
                run_peer(peer, workload, arguments.steps, seconds)


main()
