"""A training script as anyone might write it. It knows nothing of the testbed."""

import os
import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
points = torch.randn(2000, 16)
labels = (points[:, 0] > points[:, 1]).long()
model = torch.nn.Sequential(torch.nn.Linear(16, 512), torch.nn.ReLU(), torch.nn.Linear(512, 2))
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(int(sys.argv[1])):
    for step, batch in enumerate(torch.arange(dist.get_rank(), 1600, dist.get_world_size()).split(16)):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(points[batch]), labels[batch])
        loss.backward()
        optimizer.step()
        if os.environ["RANK"] == "0" and step % 5 == 0:
            print(f"Epoch {epoch} | step {step} | loss: {loss.item():.4f}")
    if dist.get_rank() == 0:
        print(f"Test accuracy {100 * (model.module(points[1600:]).argmax(1) == labels[1600:]).float().mean():.1f}%")
dist.barrier()
