"""The engines that Baton is timed against, and the workloads that each can run."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from multiprocessing import active_children, get_context

from benchmark.workloads import WORKLOADS, Seconds, Workload

PYTORCH_TOKENS = 2048  # in a sample; longer ones would take `generate` many minutes
# A second copy of the first, for TRL's vLLM, does not fit. trl_peer has no wrapper for the second.
NOT_FOR_TRL = {"qwen3-30b-a3b", "qwen3.5-4b"}


@dataclass(frozen=True)
class Peer:
    module: str  # of this package, imported only to run it, since each needs other libraries
    suits: Callable[[Workload], bool]
    compared: str = "total"  # the part of Baton's step that it does
    keeps_model: bool = False  # it starts slowly, so one start serves every workload of a policy

    def time_steps(self, names: list[str], steps: int) -> Iterator[tuple[str, list[Seconds]]]:
        """Runs the workloads that suit it in processes of their own, which give the GPU back."""
        starts = defaultdict(list)
        for name in names:
            if self.suits(WORKLOADS[name]):
                starts[WORKLOADS[name].policy if self.keeps_model else name].append(name)
        for together in starts.values():
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                try:
                    for name in together:
                        yield name, pool.submit(call, self.module, WORKLOADS[name], steps).result()
                finally:
                    pool.submit(end_children)


def call(module: str, workload: Workload, steps: int) -> list[Seconds]:
    seconds: list[Seconds] = import_module(f"benchmark.{module}").time_steps(workload, steps)
    return seconds


def end_children() -> None:
    """A pool's process waits for its children, and vLLM's engine would wait for more requests."""
    for child in active_children():
        child.terminate()


def has_fixed_samples(workload: Workload) -> bool:
    return workload.task != "sft" and not workload.stop


def suits_transformers(workload: Workload) -> bool:
    short = workload.prompt_tokens + workload.new_tokens <= PYTORCH_TOKENS
    return has_fixed_samples(workload) and short and not workload.lora_rank


def suits_vllm(workload: Workload) -> bool:
    return has_fixed_samples(workload) and workload.device == "cuda"


def suits_trl(workload: Workload) -> bool:
    is_grpo = has_fixed_samples(workload) and workload.task == "grpo"
    return is_grpo and workload.policy not in NOT_FOR_TRL


PEERS = {
    "vllm": Peer("vllm_peer", suits_vllm, compared="generate", keeps_model=True),
    "trl": Peer("trl_peer", suits_trl),
    "transformers": Peer("pytorch_peer", suits_transformers),
}
