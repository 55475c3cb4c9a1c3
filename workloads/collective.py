"""Times collectives over message sizes, checks each result, and prints JSON lines. A step is one of each.

    torchrun --standalone --nproc-per-node 2 collective.py --operations all_reduce --sizes 4096 1048576

As in nccl-tests, a size is that of a rank's whole array: what it ends with in an all-gather, and else begins with.
"""

from __future__ import annotations

import os
import time

import flips
import torch
import torch.distributed as dist
from job import Job, add_verbs_options, parser
from pacing import Pace
from runtime import refuse, report
from torch import Tensor

OPERATIONS = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]


class Exchange:
    """One operation at one size. The numbers are small and whole, so that their sums are exact in any order."""

    def __init__(self, operation: str, size: int, job: Job, seed: int) -> None:
        self._operation = operation
        self._job = job
        shape = job.ranks, max(1, size // 4 // job.ranks)
        self.size = 4 * shape[0] * shape[1]
        numbers = torch.Generator().manual_seed(seed)
        common = torch.randint(1, 1000, shape, generator=numbers).to(job.device, torch.float32)
        own, offsets = common + job.rank, torch.arange(job.ranks, device=job.device)[:, None]
        summed = common * job.ranks + offsets.sum()
        given, wanted = {
            "all_reduce": (own, summed),
            "all_gather": (own[job.rank], common + offsets),
            "reduce_scatter": (own, summed[job.rank]),
            "all_to_all": (own, common[job.rank] + offsets),
        }[operation]
        self._given, self._wanted = given.flatten(), wanted.flatten()

    def run(self, group: dist.ProcessGroup) -> dict[str, object]:
        given = flips.corrupt(self._given.clone())
        result = given if self._operation == "all_reduce" else torch.zeros_like(self._wanted)
        self._job.barrier(group)  # Or a rank's time would hold its wait for the operation before.
        self._job.synchronise()
        began = time.perf_counter()
        self._call(given, result, group)
        self._job.synchronise()
        time_s = time.perf_counter() - began
        wrong = int((result != self._wanted).sum())
        return {"operation": self._operation, "size_bytes": self.size, "time_s": time_s, "wrong": wrong}

    def _call(self, given: Tensor, result: Tensor, group: dist.ProcessGroup) -> None:
        ranks = self._job.ranks
        if self._job.ring:
            self._job.ring.all_reduce(given)
        elif self._operation == "all_reduce":
            dist.all_reduce(given, group=group)
        elif self._operation == "all_gather":
            dist.all_gather(list(result.chunk(ranks)), given, group)
        elif self._operation == "reduce_scatter":
            dist.reduce_scatter(result, list(given.chunk(ranks)), group=group)
        else:
            dist.all_to_all_single(result, given, group=group)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    arguments.add_argument("--sizes", nargs="+", type=int, default=[4096, 65536], metavar="BYTES")
    arguments.add_argument("--steps", type=int, default=200)
    add_verbs_options(arguments)
    options = arguments.parse_args()
    if options.verbs and options.operations != ["all_reduce"]:
        refuse("--verbs carries only the operation all_reduce")
    job = Job(options)
    job.connect(options)
    exchanges = [Exchange(name, size, job, options.seed) for name in options.operations for size in options.sizes]
    group = job.group()
    done, mark = torch.tensor(0, device=job.device), options.checkpoints and options.checkpoints / f"rank{job.rank}"
    if mark:  # Its only state is its step, which is the size of a file.
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
        dist.all_reduce(done.fill_(mark.stat().st_size), dist.ReduceOp.MIN, group)
    job.begin()
    pace = Pace(options.checkpoint_interval, group, job.device, int(done))
    for step in range(int(done) + 1, options.steps + 1):
        began = time.perf_counter()
        results = [exchange.run(group) for exchange in exchanges]
        samples = len(results) if job.rank == 0 else 0
        report(step=step, step_time_s=time.perf_counter() - began, samples=samples, collectives=results)
        if mark and pace.is_due(step):
            os.truncate(mark, step)
    job.leave()


if __name__ == "__main__":
    main()
