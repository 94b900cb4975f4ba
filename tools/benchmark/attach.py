"""Times the generation of a GRPO job on one core, alone and with a gend attached on another."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmark import engine
from benchmark.workloads import Workload

WORKLOAD = Workload("grpo", "distilgpt2", None, 16, 8, 8, 32, None, "cpu")


def main() -> None:
    build = Path(os.environ.get("BATON_BUILD", Path(__file__).parents[2] / "build"))
    parser = argparse.ArgumentParser(prog="tools/bench-attach", description=__doc__)
    parser.add_argument("--steps", type=int, default=4, help="the first of which is not counted")
    parser.add_argument("--set", action="append", default=[], help="passed to the coordinator")
    arguments = parser.parse_args()
    cores = [["taskset", "-c", str(core)] for core in sorted(os.sched_getaffinity(0))]
    if len(cores) < 2 or arguments.steps < 2:
        sys.exit("error: this needs two cores and two steps")
    coordinator = [*cores[0], str(build / "coordinator" / "coordinator")]
    coordinator += [f"--set={setting}" for setting in arguments.set]

    def generation_seconds(folder: Path) -> float:
        job = engine.job_for(WORKLOAD, folder, arguments.steps)
        lines = engine.run_job(job, folder / "job", coordinator)
        return statistics.median(float(line["seconds"]["generate"]) for line in lines[1:])

    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        alone = generation_seconds(Path(first))
        print(f"alone     {alone:.2f} s", flush=True)
        with subprocess.Popen([*cores[1], build / "gend" / "gend", "--attach", f"{second}/job"]):
            helped = generation_seconds(Path(second))
        print(f"attached  {helped:.2f} s, {alone / helped:.2f} times as fast")
        weights = [Path(job, "job/final/model.safetensors").read_bytes() for job in (first, second)]
        if weights[0] != weights[1]:
            sys.exit("error: the two jobs ended with different weights")


main()
