"""Runs dpo.json's job in TRL: dpo_trl.py SEED OUTPUT_DIR TRAIN.jsonl HELD_OUT.jsonl."""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset  # type: ignore[import-untyped]
from training import HERE, read_lines, write_lines
from trl.trainer.dpo_config import DPOConfig
from trl.trainer.dpo_trainer import DPOTrainer

MICRO_BATCH = 16


def train(seed: int, output: Path, pairs: Path, held_out: Path) -> None:
    job = json.loads((HERE / "dpo.json").read_text())
    training = job["training"]
    config = DPOConfig(
        output_dir=str(output),
        seed=seed,
        # As in Baton, a GPU computes in bf16 and updates weights of fp32.
        bf16=torch.cuda.is_available(),
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        beta=job["algorithm"]["beta"],
        max_length=job["data"]["max_tokens"],
        num_train_epochs=training["epochs"],
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=training["batch_size"] // MICRO_BATCH,
        learning_rate=training["learning_rate"],
        lr_scheduler_type=training["schedule"],
        adam_beta1=training["betas"][0],
        adam_beta2=training["betas"][1],
        max_grad_norm=training["max_grad_norm"],
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = DPOTrainer(
        job["model"],
        args=config,
        train_dataset=Dataset.from_list(read_lines(pairs)),
        eval_dataset=Dataset.from_list(read_lines(held_out)),
    )
    trainer.train()
    steps = [line for line in trainer.state.log_history if "loss" in line]
    trainer.evaluate()
    end = trainer.state.log_history[-1]
    write_lines(
        output / "eval.jsonl",
        [{"accuracy": end["eval_rewards/accuracies"], "loss": end["eval_loss"]}],
    )
    write_lines(output / "metrics.jsonl", [{"accuracy": s["rewards/accuracies"]} for s in steps])


if __name__ == "__main__":
    train(int(sys.argv[1]), *map(Path, sys.argv[2:]))
