"""Runs grpo.json's job in TRL: grpo_trl.py SEED OUTPUT_DIR ROWS.jsonl."""

import json
import sys
from pathlib import Path

from datasets import Dataset  # type: ignore[import-untyped]
from reward import short_and_right
from training import HERE, read_lines, write_lines
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer


def train(seed: int, output: Path, rows: Path) -> None:
    job = json.loads((HERE / "grpo.json").read_text())
    generation, training = job["generation"], job["training"]
    config = GRPOConfig(
        output_dir=str(output),
        seed=seed,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        activation_checkpointing=False,
        num_generations=generation["samples_per_prompt"],
        max_completion_length=generation["max_new_tokens"],
        temperature=generation["temperature"],
        max_steps=training["steps"],
        per_device_train_batch_size=training["batch_size"] * generation["samples_per_prompt"],
        learning_rate=training["learning_rate"],
        lr_scheduler_type="constant",
        adam_beta1=training["betas"][0],
        adam_beta2=training["betas"][1],
        max_grad_norm=training["max_grad_norm"],
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    dataset = Dataset.from_list(read_lines(rows))
    trainer = GRPOTrainer(job["model"], short_and_right, config, dataset)
    trainer.train()
    steps = [line for line in trainer.state.log_history if "reward" in line]
    write_lines(output / "metrics.jsonl", steps)


if __name__ == "__main__":
    train(int(sys.argv[1]), *map(Path, sys.argv[2:]))
