"""Trains a small BERT with Hugging Face's Trainer."""

import argparse
import tempfile

import torch
from sentences import make_examples, make_model
from transformers import Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

set_seed(args.seed)
training, validation = make_examples(1280), make_examples(200)
with tempfile.TemporaryDirectory() as output:
    settings = TrainingArguments(
        output_dir=output,
        num_train_epochs=3,
        per_device_train_batch_size=16,
        learning_rate=2e-3,
        eval_strategy="epoch",
        save_strategy="no",
        report_to="none",
        seed=args.seed,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(
        make_model(),
        settings,
        train_dataset=training,
        eval_dataset=validation,
        compute_metrics=lambda scored: {"accuracy": (scored.predictions.argmax(1) == scored.label_ids).mean()},
    )
    trainer.train()

if trainer.is_world_process_zero():
    print(f"Trained for {trainer.state.global_step} steps on {round(trainer.state.epoch) * len(training)} samples")
