"""Trains a small classifier on the UCI digits with DistributedDataParallel, and prints its metrics as JSON lines.

    torchrun --standalone --nproc-per-node 2 train.py --steps 100

The data is "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak), as scikit-learn ships it.
"""

import argparse
import hashlib
import json
import os
import sys
import time
from datetime import timedelta
from typing import cast

import flips
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.distributed import GradBucket  # type: ignore[attr-defined]

EVALUATE_EVERY = 50


def report(**values: object) -> None:
    sys.stdout.write(json.dumps(values) + "\n")  # One write, so that ranks that share a terminal do not mix.
    sys.stdout.flush()


def load_data() -> list[Tensor]:
    """Training images, held-out images, and their labels. The split is the same for every seed."""
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split((images / 16).astype("float32"), labels, test_size=0.2, stratify=labels, random_state=0)
    return [torch.from_numpy(part) for part in parts]


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    return int((model(images).argmax(dim=1) == labels).sum()) / len(labels)


@torch.no_grad()
def describe_weights(model: nn.Module) -> dict[str, object]:
    """A hash, and 16 fixed random projections, from which the distance between two models can be estimated."""
    weights = nn.utils.parameters_to_vector(model.parameters())
    directions = torch.randn(16, len(weights), generator=torch.Generator().manual_seed(0))
    return {
        "weights_sha256": hashlib.sha256(weights.numpy().tobytes()).hexdigest(),
        "weights_sketch": (directions @ weights).tolist(),
    }


def average_gradients(group: dist.ProcessGroup, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    """What DistributedDataParallel does by itself, with a place for silent corruption on the way out."""
    gradients = bucket.buffer().div_(group.size())
    flips.spoil(gradients)
    summed = dist.all_reduce(gradients, group=group, async_op=True).get_future()
    return cast("torch.futures.Future[Tensor]", summed.then(lambda done: done.value()[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--batch-size", type=int, default=32, help="for each rank")
    parser.add_argument("--learning-rate", type=float, default=0.1)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=30, help="seconds to wait for a collective")
    options = parser.parse_args()

    torch.set_num_threads(1)
    images, held_out_images, labels, held_out_labels = load_data()
    # Starting may take longer than the timeout that is under study, so only the training has that one.
    dist.init_process_group("gloo", timeout=timedelta(seconds=max(options.timeout, 60)))
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=options.timeout))
    rank, ranks = dist.get_rank(), dist.get_world_size()
    report(backend=dist.get_backend(), interface=os.environ.get("GLOO_SOCKET_IFNAME", ""))

    torch.manual_seed(options.seed)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    parallel = nn.parallel.DistributedDataParallel(model, process_group=group)
    parallel.register_comm_hook(group, average_gradients)
    flips.listen()
    optimizer = torch.optim.SGD(parallel.parameters(), lr=options.learning_rate, momentum=0.9)
    order = torch.Generator().manual_seed(options.seed)

    for step in range(1, options.steps + 1):
        began = time.perf_counter()
        # Every rank draws the same global batch, and takes its own share of it.
        batch = torch.randint(len(labels), (ranks, options.batch_size), generator=order)[rank]
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(parallel(images[batch]), labels[batch])
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        metrics = {"step_time_s": time.perf_counter() - began, "loss": loss.item(), "samples": len(batch)}
        if step % EVALUATE_EVERY == 0 or step == options.steps:
            metrics["accuracy"] = accuracy(model, held_out_images, held_out_labels)
        report(step=step, **metrics)

    report(**describe_weights(model))
    # A rank that left early would reset connections that still hold data for the others.
    dist.barrier(group)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
