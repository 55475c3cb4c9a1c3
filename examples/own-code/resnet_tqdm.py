"""Trains a small residual network to tell which way a noisy image's stripes run."""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
        )

    def forward(self, x):
        return torch.relu(x + self.layers(x))


def stripes(count):
    labels = torch.randint(4, (count,))
    rows, columns = torch.meshgrid(torch.arange(12), torch.arange(12), indexing="ij")
    waves = torch.stack([rows, columns, rows + columns, rows - columns])[labels]
    images = torch.sin(waves + 6.3 * torch.rand(count, 1, 1)) + 2 * torch.randn(count, 12, 12)
    return images[:, None], labels


parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--epochs", type=int, default=4)
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(args.seed)
training, (test_images, test_labels) = TensorDataset(*stripes(1000)), stripes(400)
sampler = DistributedSampler(training, seed=args.seed)
network = nn.Sequential(
    nn.Conv2d(1, 24, 3, padding=1), Block(24), Block(24), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 4)
)
model = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

steps = samples = 0
for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    model.train()
    bar = tqdm(DataLoader(training, 16, sampler=sampler), desc=f"Epoch {epoch + 1}", disable=dist.get_rank() > 0)
    for images, labels in bar:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        bar.set_postfix(loss=f"{loss.item():.3f}")
        steps, samples = steps + 1, samples + len(labels) * dist.get_world_size()
    if dist.get_rank() == 0:
        with torch.no_grad():
            right = int((network.eval()(test_images).argmax(1) == test_labels).sum())
        print(f"Test set: Accuracy: {right}/{len(test_labels)} ({right / len(test_labels):.0%})")

if dist.get_rank() == 0:
    print(f"Trained for {steps} steps on {samples} samples")
dist.barrier()
dist.destroy_process_group()
