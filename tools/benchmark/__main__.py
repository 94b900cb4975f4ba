"""Times whole steps of Baton and of its peers, and prints the medians of those after the first."""

import argparse
import gc
import os
import statistics
import tempfile
from pathlib import Path

from benchmark import engine
from benchmark.workloads import WORKLOADS, Seconds, Workload

PEERS = ["transformers", "graphed"]
PYTORCH_WORKLOADS = ["decode-6.7b", "ppo-350m", "ppo-1.3b", "grpo-1.5b", "equal-1.5b", "ppo-cpu"]


def parse_arguments() -> argparse.Namespace:
    build = Path(os.environ.get("BATON_BUILD", Path(__file__).parents[2] / "build"))
    usual = [name for name, workload in WORKLOADS.items() if workload.floor]
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=usual)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="need PyTorch")
    parser.add_argument("--steps", type=int, default=4, help="the first of which is not counted")
    parser.add_argument("--set", action="append", default=[], help="passed to the coordinator")
    parser.add_argument("--coordinator", default=str(build / "coordinator" / "coordinator"))
    return parser.parse_args()


def medians(steps: list[Seconds]) -> Seconds:
    counted = steps[1:] or steps
    return {phase: statistics.median(step[phase] for step in counted) for phase in counted[0]}


def print_row(name: str, seconds: Seconds, remark: str) -> None:
    phases = [f"{key} {value:.3f}" for key, value in seconds.items() if key != "total" and value]
    print(f"  {name:13}{seconds['total']:7.3f} s  {remark:20}{', '.join(phases)}", flush=True)


def run_peers(workload: Workload, names: list[str], steps: int, baton: float) -> None:
    import torch  # only now, so that Baton alone can be timed without it

    from benchmark.peer import Peer

    for name in names:
        if name == "graphed" and workload.device != "cuda":
            continue
        seconds = medians(Peer(workload).time_steps(steps, graphed=name == "graphed"))
        print_row(name, seconds, f"{seconds['total'] / baton:.2f} times Baton's")
        gc.collect()
        torch.cuda.empty_cache()


def main() -> None:
    arguments = parse_arguments()
    command = [arguments.coordinator, *(f"--set={setting}" for setting in arguments.set)]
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
        print_row("Baton", seconds, remark)
        if arguments.peers and name in PYTORCH_WORKLOADS:
            run_peers(workload, arguments.peers, arguments.steps, seconds["total"])


main()
