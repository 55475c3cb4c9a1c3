"""How a workload is launched, and what its output means."""

import json

from pydantic import ValidationError

from ibtestbed.campaign.plan import Trial
from ibtestbed.labs.lab import Lab
from ibtestbed.store.records import RankConnected, StepFinished, Weights

_Report = RankConnected | StepFinished | Weights
_REPORTS: dict[str, type[_Report]] = {
    "step": StepFinished,
    "backend": RankConnected,
    "weights_sha256": Weights,
}


def launch_order(lab: Lab, trial: Trial, rank: int) -> dict[str, object]:
    """The variables are torchrun's. Ranks meet on the management network, and then talk over the fabric."""
    job = trial.job
    options = {
        "steps": job.steps,
        "batch-size": job.batch_size,
        "learning-rate": job.learning_rate,
        "seed": trial.workload_seed,
        "timeout": job.timeout_s,
    }
    env = {
        "RANK": rank,
        "LOCAL_RANK": 0,
        "WORLD_SIZE": len(job.nodes),
        "MASTER_ADDR": lab.hosts[job.nodes[0]].address,
        "MASTER_PORT": lab.hosts[job.nodes[0]].port,
        "GLOO_SOCKET_IFNAME": lab.hosts[job.nodes[rank]].interface,
    }
    return {
        "trial": trial.id,
        "rank": rank,
        "program": f"{job.workload}.py",
        "arguments": [f"--{name}={value}" for name, value in options.items()],
        "env": {name: str(value) for name, value in env.items()},
    }


def parse_output(line: str, rank: int, t: float) -> _Report | None:
    """None for a line that belongs in the rank's log."""
    try:
        values = json.loads(line) if line.startswith("{") else {}
        kind = next((kind for key, kind in _REPORTS.items() if key in values), None)
        return kind.model_validate(values | {"rank": rank, "t": t}) if kind else None
    except (json.JSONDecodeError, ValidationError):
        return None
