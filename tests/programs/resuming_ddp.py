"""A training script with a timeout and checkpoints of its own, as anyone who runs under torchrun might write it."""

import hashlib
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo", timeout=timedelta(seconds=120))
group = dist.new_group(timeout=timedelta(seconds=5))
torch.manual_seed(0)
points = torch.randn(2000, 16)
labels = (points[:, 0] > points[:, 1]).long()
model = torch.nn.Sequential(torch.nn.Linear(16, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 2))
done, file = 0, Path(os.environ.get("IBTESTBED_CHECKPOINTS", "/nowhere"), "model.pt")
if file.exists():
    done, weights = torch.load(file)
    model.load_state_dict(weights)
spread = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
optimizer = torch.optim.SGD(spread.parameters(), lr=0.01)
for step in range(done + 1, int(sys.argv[1]) + 1):
    batch = (torch.arange(16) + 16 * (step * dist.get_world_size() + dist.get_rank())) % 2000
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(spread(points[batch]), labels[batch]).backward()
    optimizer.step()
    print(f"step {step}")
    if step % 20 == 0 and dist.get_rank() == 0 and file.parent.exists():
        torch.save((step, model.state_dict()), file.with_suffix(".new"))
        file.with_suffix(".new").replace(file)
print("weights", hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in model.parameters())).hexdigest())
dist.barrier()
