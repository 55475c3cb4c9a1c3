"""Serves a model under an open-loop load, and prints a JSON line for each request.

    torchrun --standalone --nproc-per-node 3 infer.py --mode replicas --rate 50 --duration 5
    torchrun --standalone --nproc-per-node 2 infer.py --model distilbert/distilgpt2 --rate 0.5 --deadline 5

Requests fall due at even intervals, whether or not those before them have been answered.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import time
import zlib
from pathlib import Path
from typing import Any

import chain
import models
import pretrained
import torch
import torch.distributed as dist
from job import Job, parser
from pretrained_services import LanguageModel, PretrainedClassifier
from replicas import Client, Replica, Router
from runtime import in_one_line, refuse, report
from services import Classifier, Request, Service, answer
from tiers import Device

_WARM_UP_S, _WARM_UP_REQUESTS, _WARM_UP_LIMIT_S = 1.0, 30, 600.0


def read_options() -> argparse.Namespace:
    options = parser(__doc__)
    models.add_options(options)
    options.add_argument("--tokens", type=int, default=8, help="that a language model writes for each request")
    options.add_argument("--mode", choices=["pipeline", "replicas", "tiers"], default="pipeline")
    options.add_argument("--tiers", type=json.loads, nargs="+", metavar="JSON", help="one for each rank")
    options.add_argument("--rate", type=float, default=20, help="requests a second")
    options.add_argument("--duration", type=float, default=20, help="seconds")
    options.add_argument("--deadline", type=float, default=0.5, help="seconds")
    options.add_argument("--retries", type=int, default=1)
    options.add_argument("--retry-after", type=float, help="seconds of silence; a third of the deadline by default")
    options.add_argument("--failover", action=argparse.BooleanOptionalAction, default=True)
    return options.parse_args()


def make_service(options: argparse.Namespace, rank: int, ranks: int, device: torch.device) -> Service:
    """The whole model that a rank starts from, before it has been trained."""
    if options.mode == "tiers":
        if len(options.tiers or ()) != ranks:
            refuse(f"--tiers needs one for each of the {ranks} ranks")
        options = argparse.Namespace(**vars(options) | options.tiers[rank])
    if models.is_built_in(options.model):
        return Classifier(options, device, ranks if options.mode == "pipeline" else 1)
    if pretrained.task_of(options.model) == "language":
        return LanguageModel(options, device)
    return PretrainedClassifier(options, device)


def answer_alone(service: Service) -> list[int]:
    answer(service, request := Request(service, 0, 0.0))
    return request.labels


def require_same_requests(checksums: list[int]) -> None:
    if len(set(checksums)) > 1:
        refuse("the tiers' models must all take the same requests: the same tokenizer, or the same image_size")


def checksum_of_requests(service: Service) -> int:
    return zlib.crc32(service.prompts.contiguous().numpy().tobytes(), service.outputs)


@torch.no_grad()
def check(options: argparse.Namespace) -> None:
    """Have each different model answer a request, and see that it can be split if it must be."""
    checksums = []
    for rank in range(options.check if options.mode == "tiers" else 1):
        service = make_service(options, rank, options.check, torch.device("cpu"))
        try:
            answer_alone(service)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            refuse(f"the model cannot take this data: {in_one_line(error)}")
        checksums.append(checksum_of_requests(service))
    require_same_requests(checksums)
    if options.mode == "pipeline":
        service.keep(0, options.check)
    print("{}")


def time_served_s(folder: Path) -> float:
    """How long ago the load began. Clients do not wait for a restart, so a service keeps nothing else."""
    if (mark := folder / "began").exists():
        return time.time() - float(mark.read_text())
    folder.mkdir(parents=True, exist_ok=True)
    mark.write_text(str(time.time()))
    return 0.0


def drive(front: chain.Head | Client, service: Service, options: argparse.Namespace, wanted: list[int]) -> None:
    """The warm-up, one request at a time, shows that the service answers as one process does, and how quickly."""
    times: list[float] = []
    while len(times) < 3 or (len(times) < _WARM_UP_REQUESTS and sum(times) < _WARM_UP_S):
        request = Request(service, 0, time.monotonic())
        front.serve(iter([request]), request.due + _WARM_UP_LIMIT_S)
        times.append(time.monotonic() - request.due)
        if request.labels != wanted:
            refuse(f"spread over these nodes, {options.model} does not answer as it does in one process")
    if options.mode != "tiers":  # There a request's time is mostly its way, on which others can travel beside it.
        report(capacity_per_s=1 / statistics.median(times))
    start, count = time.monotonic(), math.ceil(round(options.rate * options.duration, 6))
    past_s = time_served_s(options.checkpoints) if options.checkpoints else 0.0
    places = range(math.ceil(past_s * options.rate), count)
    requests = (Request(service, place + 1, start - past_s + place / options.rate) for place in places)
    front.serve(requests, start - past_s + options.duration + options.timeout)
    front.close()


def main() -> None:
    options = read_options()
    if options.check:
        check(options)
        return
    job = Job(options)
    if job.ranks < 2:
        refuse("it needs two ranks or more")
    service = make_service(options, job.rank, job.ranks, job.device)
    service.train(is_shared=options.mode != "tiers")
    wanted = answer_alone(service)
    if options.mode == "pipeline":
        service.keep(job.rank, job.ranks)
        ring = chain.Ring(job, service)
        job.begin()
        if job.rank:
            chain.pass_on(ring, service)
        else:
            drive(chain.Head(ring, service), service, options, wanted)
        job.leave()
        return
    replica = Replica(service) if job.rank else None
    told: list[Any] = [None] * job.ranks
    dist.all_gather_object(told, (replica and replica.address, wanted, checksum_of_requests(service)))
    addresses, answers, checksums = map(list, zip(*told))
    require_same_requests(checksums)
    job.begin("tcp")
    job.leave()
    if replica:
        replica.serve(options.duration + options.timeout + _WARM_UP_LIMIT_S)
    elif options.mode == "tiers":
        drive(Device(service, addresses[1:], options), service, options, answers[-1])
    else:
        drive(Router(addresses[1:], options), service, options, wanted)


if __name__ == "__main__":
    main()
