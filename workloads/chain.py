"""One model split over the ranks. Rank 0 takes the requests, and the last rank sends their outputs back to it."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Iterator

import flips
import torch
import torch.distributed as dist
from job import Job
from services import Request, Service
from torch import Tensor

# In place of a request's number. A ring with nothing to carry must not time out.
_IDLE, _STOP = -1, -2
_IDLE_S = 0.25


class Ring:
    """A message is a request's number, whether its output will be the last, and a tensor."""

    def __init__(self, job: Job) -> None:
        self._device = job.device
        self._before, self._after = (job.rank - 1) % job.ranks, (job.rank + 1) % job.ranks
        hops = [job.group([rank, (rank + 1) % job.ranks]) for rank in range(job.ranks)]
        self._in, self._out = hops[self._before], hops[job.rank]

    def send(self, number: int, is_final: bool = False, x: Tensor | None = None) -> None:
        shape = [] if x is None else list(x.shape)
        heading = torch.tensor([number, is_final, *shape, *[0] * (4 - len(shape))], device=self._device)
        dist.send(heading, self._after, self._out)
        if x is not None:
            dist.send(flips.spoilt(x.contiguous()), self._after, self._out)

    def receive(self) -> tuple[int, bool, Tensor | None]:
        heading = torch.empty(6, dtype=torch.int64, device=self._device)
        dist.recv(heading, self._before, self._in)
        number, is_final, *shape = heading.tolist()
        if number < 0:
            return number, False, None
        x = torch.empty([size for size in shape if size], device=self._device)
        dist.recv(x, self._before, self._in)
        return number, bool(is_final), x


def pass_on(ring: Ring, service: Service) -> None:
    """What every rank but the first does."""
    number = 0
    while number != _STOP:
        number, is_final, x = ring.receive()
        ring.send(number, is_final, None if x is None else service.forward(number, x, is_final))


class Head:
    def __init__(self, ring: Ring, service: Service) -> None:
        self._ring = ring
        self._service = service
        self._under_way: dict[int, Request] = {}
        self._outputs: queue.Queue[tuple[Request, Tensor] | Exception] = queue.Queue()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def serve(self, requests: Iterator[Request], closing: float) -> None:
        """Those that are still waiting their turn at ``closing`` are lost."""
        for request in requests:
            self._follow_up()
            while (early_s := request.due - time.monotonic()) > 0:
                self._follow_up(early_s)
            if time.monotonic() > closing:
                request.end()
                continue
            request.begin_try()
            self._under_way[request.number] = request
            self._send(request, request.prompt)
        while self._under_way:
            self._follow_up(_IDLE_S)

    def close(self) -> None:
        self._ring.send(_STOP)
        self._listener.join()

    def _send(self, request: Request, x: Tensor) -> None:
        is_final = len(request.labels) == self._service.outputs - 1
        self._ring.send(request.number, is_final, self._service.forward(request.number, x, is_final))

    def _follow_up(self, patience_s: float = 0) -> None:
        """Outputs that have come back go before new requests."""
        outputs = []
        with contextlib.suppress(queue.Empty):
            outputs.append(self._outputs.get(timeout=min(patience_s, _IDLE_S)))
            outputs += [self._outputs.get() for _ in range(self._outputs.qsize())]
        if not outputs and patience_s >= _IDLE_S:
            self._ring.send(_IDLE)
        for output in outputs:
            if isinstance(output, Exception):
                raise output
            if not output[0].is_answered:
                self._send(*output)
            else:
                del self._under_way[output[0].number]

    def _listen(self) -> None:
        """Apart from the sending, which may be stuck while answers still come."""
        try:
            while (message := self._ring.receive())[0] != _STOP:
                if (output := message[2]) is not None:
                    request = self._under_way[message[0]]
                    request.take(output)
                    if request.is_answered:
                        request.end()
                    self._outputs.put((request, output))
        except RuntimeError as error:
            self._outputs.put(error)
