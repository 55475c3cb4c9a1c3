"""What every workload does first and last: it joins the other ranks, and leaves them."""

from __future__ import annotations

import argparse
import os
import sys
from datetime import timedelta
from pathlib import Path
from typing import NoReturn, cast

import flips
import torch
import torch.distributed as dist
from reporter import report

_START_LIMIT_S = 600.0  # Starting may take longer than the timeout that is under study.


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--seed", type=int, default=1)
    options.add_argument("--timeout", type=float, default=30, help="seconds to wait for a collective")
    options.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="save here, and resume from here")
    options.add_argument("--checkpoint-interval", type=float, default=10, metavar="SECONDS")
    return options


def refuse(message: str) -> NoReturn:
    """For a mistake in the settings or the data. The exit code is argparse's."""
    print(f"error: {message}", file=sys.stderr, flush=True)
    sys.exit(2)


class Job:
    """NCCL where there is a GPU, and Gloo where there is none."""

    def __init__(self, timeout_s: float) -> None:
        torch.set_num_threads(1)
        self.timeout_s = timeout_s
        self.device = torch.device("cpu")
        if torch.cuda.is_available():
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(self.device)
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=max(timeout_s, _START_LIMIT_S)))
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()

    def group(self, ranks: list[int] | None = None) -> dist.ProcessGroup:
        """One that gives up after the job's timeout. Every rank calls this, once its slow preparations are over."""
        dist.barrier()
        return cast("dist.ProcessGroup", dist.new_group(ranks, timeout=timedelta(seconds=self.timeout_s)))

    def begin(self, backend: str | None = None) -> None:
        flips.listen()
        report(backend=backend or dist.get_backend())

    def synchronise(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def leave(self) -> None:
        """A rank that left early would reset connections that still hold data for the others."""
        dist.barrier()
        dist.destroy_process_group()
