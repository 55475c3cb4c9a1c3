"""Each rank keeps its own share of a checkpoint, so the folder need not be a shared one."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from parallelisms import Parallelism
from runtime import refuse
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only


class Checkpoints:
    def __init__(
        self, folder: Path, recipe: str, spread: Parallelism, optimizer: torch.optim.Optimizer, order: torch.Generator
    ) -> None:
        """``recipe`` has the settings that a run must share with the one that it resumes."""
        self._folder = folder / f"rank{spread.job.rank}"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._recipe = recipe
        self._spread = spread
        self._optimizer = optimizer
        self._order = order

    def save(self, step: int) -> None:
        """A file appears whole or not at all, and the one before it goes only when every rank has the new one."""
        state = {
            "recipe": self._recipe,
            "weights": [weight.detach() for weight in self._spread.part.parameters()],
            "buffers": list(self._spread.part.buffers()),
            "optimizer": self._optimizer.state_dict(),
            "order": self._order.get_state(),
            "random": torch.get_rng_state(),
            "gpu_random": torch.cuda.get_rng_state() if self._spread.job.device.type == "cuda" else None,
        }
        with (draft := self._folder / "draft").open("wb") as file:
            torch.save(tree_map_only(DTensor, DTensor.to_local, state), file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._folder / f"{step}.pt")
        handle = os.open(self._folder, os.O_RDONLY)
        os.fsync(handle)
        os.close(handle)
        self._spread.job.barrier(self._spread.group)
        for older in self._steps() - {step}:
            (self._folder / f"{older}.pt").unlink()

    def restore(self) -> int:
        """Load the last step that every rank has saved. Returns that step, or 0."""
        offers: list[Any] = [None] * self._spread.job.ranks
        dist.all_gather_object(offers, self._steps())
        step: int = max(set.intersection(*offers), default=0)
        states = {each: torch.load(self._folder / f"{each}.pt", weights_only=True) for each in self._steps()}
        if others := {state["recipe"] for state in states.values()} - {self._recipe}:
            refuse(f"{self._folder.parent} has the checkpoints of another job ({others.pop()})")
        if step:
            self._load(states[step])
        return step

    def _load(self, state: dict[str, Any]) -> None:
        def like(weight: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
            if not isinstance(weight, DTensor) or not local.dim():
                return local
            mesh, places = weight.device_mesh, weight.placements
            return DTensor.from_local(local, mesh, places, shape=weight.shape, stride=weight.stride())

        for number, weight in enumerate(self._spread.part.parameters()):
            weight.detach().copy_(like(weight, state["weights"][number]))
            moments = state["optimizer"]["state"].get(number, {})
            moments.update({name: like(weight, value) for name, value in moments.items()})
        for buffer, saved in zip(self._spread.part.buffers(), state.get("buffers", ())):
            buffer.copy_(saved)
        self._optimizer.load_state_dict(state["optimizer"])
        self._order.set_state(state["order"])
        torch.set_rng_state(state["random"])
        if state.get("gpu_random") is not None:
            torch.cuda.set_rng_state(state["gpu_random"])

    def _steps(self) -> set[int]:
        return {int(file.stem) for file in self._folder.glob("*.pt") if file.stem.isdigit()}
