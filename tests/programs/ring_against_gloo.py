"""Run by torchrun. The ring's messages go by Gloo here; over queue pairs they are tested in guests."""

import ring
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()


def shift(given, count):
    result = given.new_empty(count)
    sends = [dist.isend(given.clone(), (rank - 1) % ranks)] if len(given) else []
    if count:
        dist.recv(result, (rank + 1) % ranks)
    for send in sends:
        send.wait()
    return result


for length in (1, 7, 1024, 85_002, 3_000_001):
    ours = torch.randn(length, generator=torch.Generator().manual_seed(rank))
    theirs = ours.clone()
    ring.all_reduce(ours, rank, ranks, shift)
    dist.all_reduce(theirs)
    print("same" if torch.equal(ours, theirs) else f"not so for {length}", flush=True)
