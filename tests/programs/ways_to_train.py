"""Twenty steps of eight samples a rank, in the way that its argument names. It knows nothing of the testbed."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

way = sys.argv[1]
dist.init_process_group("gloo")
torch.manual_seed(0)
models = [nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)) for _ in range(2)]
if way == "fsdp":
    for module in (models[0][0], models[0][2], models[0]):
        fully_shard(module)
else:
    models = [nn.parallel.DistributedDataParallel(model) for model in models]
if way == "compiled":
    models = [torch.compile(model, backend="aot_eager") for model in models]
optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in models]
# The scale starts so high that the first steps overflow, and are skipped.
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, enabled=way == "scaled")
for step in range(20):
    for turn in {"gan": [0, 1], "phases": [step // 10]}.get(way, [0]):
        optimizers[turn].zero_grad()
        loss = 100 * models[turn](torch.randn(8, 4)).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizers[turn])
        scaler.update()
        if step == turn == 0:
            print("first loss", loss.item())
dist.barrier()
