"""Trains a small network with DeepSpeed, whose ZeRO stage 3 shards the weights, the gradients and the optimizer."""

import argparse

import deepspeed
import torch
from torch import nn

CONFIG = {
    "train_micro_batch_size_per_gpu": 16,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 100_000, "stage3_param_persistence_threshold": 0},
    "optimizer": {"type": "Adam", "params": {"lr": 0.003, "torch_adam": True}},
}

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--local_rank", type=int, default=0)
args = parser.parse_args()

deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
torch.manual_seed(args.seed)
points = torch.randn(8000, 16)
labels = (points[:, 0] * points[:, 1] > 0).long()
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=CONFIG)
points, labels = points.to(engine.device), labels.to(engine.device)

for batch in torch.arange(engine.global_rank, 7680, engine.world_size).split(16):
    engine.backward(nn.functional.cross_entropy(engine(points[batch]), labels[batch]))
    engine.step()

engine.eval()
with torch.no_grad():
    accuracy = (engine(points[7680:]).argmax(1) == labels[7680:]).float().mean()
if engine.global_rank == 0:
    print(f"validation accuracy: {accuracy:.4f}")
    print(f"Trained for {engine.global_steps} steps on {engine.global_samples} samples")
torch.distributed.barrier()
