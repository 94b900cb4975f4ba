"""Runs grpo.json's job in TRL: train_trl.py ROWS.jsonl SEED OUTPUT_DIR."""

import json
import sys
from pathlib import Path

from datasets import Dataset  # type: ignore[import-untyped]
from reward import short_and_right
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer


def train(rows: Path, seed: int, output: Path) -> None:
    job = json.loads(Path(__file__).with_name("grpo.json").read_text())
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
    dataset = Dataset.from_list([json.loads(line) for line in rows.read_text().splitlines()])
    trainer = GRPOTrainer(job["model"], short_and_right, config, dataset)
    trainer.train()
    steps = [line for line in trainer.state.log_history if "reward" in line]
    (output / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in steps))


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
