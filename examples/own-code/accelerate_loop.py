"""Trains a small BERT with accelerate, which adds up the gradients of two batches for each step."""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from sentences import make_examples, make_model
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

accelerator = Accelerator(gradient_accumulation_steps=2)
set_seed(args.seed)
model = make_model()
model, optimizer, training, validation = accelerator.prepare(
    model,
    torch.optim.AdamW(model.parameters(), lr=2e-3),
    DataLoader(make_examples(1280), 8, shuffle=True),
    DataLoader(make_examples(200), 50),
)

steps = samples = 0
for epoch in range(3):
    model.train()
    for batch in training:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        steps += accelerator.sync_gradients
        samples += len(batch["labels"]) * accelerator.num_processes
    model.eval()
    with torch.no_grad():
        marks = [model(**batch).logits.argmax(1) == batch["labels"] for batch in validation]
    accuracy = accelerator.gather(torch.cat(marks).float()).mean().item()
    accelerator.print(f"epoch {epoch}:", {"accuracy": accuracy})

accelerator.print(f"Trained for {steps} steps on {samples} samples")
accelerator.end_training()
