"""The engines that Baton is timed against, and the workloads that each can run."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from multiprocessing import get_context

from benchmark.workloads import Seconds, Workload

PYTORCH_TOKENS = 2048  # in a sample; longer ones would take `generate` many minutes


@dataclass(frozen=True)
class Peer:
    module: str  # of this package, imported only to run it, since each needs other libraries
    function: str  # takes a workload and a number of steps, and returns each step's seconds
    suits: Callable[[Workload], bool]
    compared: str = "total"  # the part of Baton's step that it does

    def time_steps(self, workload: Workload, steps: int) -> list[Seconds]:
        """Runs in a process of its own, which gives the GPU back whole."""
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(call, self.module, self.function, workload, steps).result()


def call(module: str, function: str, workload: Workload, steps: int) -> list[Seconds]:
    seconds: list[Seconds] = getattr(import_module(f"benchmark.{module}"), function)(
        workload, steps
    )
    return seconds


def has_fixed_samples(workload: Workload) -> bool:
    return workload.task != "sft" and not workload.stop


def suits_transformers(workload: Workload) -> bool:
    short = workload.prompt_tokens + workload.new_tokens <= PYTORCH_TOKENS
    return has_fixed_samples(workload) and short and not workload.lora_rank


def suits_graphed(workload: Workload) -> bool:
    return suits_transformers(workload) and workload.device == "cuda"


def suits_vllm(workload: Workload) -> bool:
    return has_fixed_samples(workload) and workload.device == "cuda"


def suits_trl(workload: Workload) -> bool:
    return has_fixed_samples(workload) and workload.task == "grpo"


PEERS = {
    "transformers": Peer("pytorch_peer", "time_eager_steps", suits_transformers),
    "graphed": Peer("pytorch_peer", "time_graphed_steps", suits_graphed),
    "vllm": Peer("vllm_peer", "time_steps", suits_vllm, compared="generate"),
    "trl": Peer("trl_peer", "time_steps", suits_trl),
}
