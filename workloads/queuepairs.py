"""All-reduce over RC queue pairs, for ranks with no GPU and so no NCCL. It needs rdma-core's pyverbs."""

from __future__ import annotations

import time
from collections import Counter
from typing import Any

import ring
import torch
import torch.distributed as dist
from pyverbs.addr import GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR
from runtime import report
from torch import Tensor

# From verbs.h. pyverbs has moved its own names for them between releases.
_RC, _LOCAL_WRITE, _ETHERNET = 2, 1, 2
_STATUS_NAMES = """SUCCESS LOC_LEN_ERR LOC_QP_OP_ERR LOC_EEC_OP_ERR LOC_PROT_ERR WR_FLUSH_ERR MW_BIND_ERR BAD_RESP_ERR
LOC_ACCESS_ERR REM_INV_REQ_ERR REM_ACCESS_ERR REM_OP_ERR RETRY_EXC_ERR RNR_RETRY_EXC_ERR"""
_STATUSES = {number: f"IBV_WC_{name}" for number, name in enumerate(_STATUS_NAMES.split())}
_WAIT_FOR_EVER = 7  # For a peer that has no buffer ready, as NCCL does.

_PIECE_BYTES = 1 << 18  # The longest message.
_SLOTS = 8  # Buffers that wait for messages. One more is for sending.
_LEAST_PAUSE_S, _MOST_PAUSE_S = 0.0005, 0.02  # Between polls. A stalled rank leaves its core to others.


class Ring:
    """Each rank sends to the one before it, and hears from the one after. They meet through PyTorch's default group."""

    def __init__(self, place: str, ib_timeout: int, retry_count: int, timeout_s: float) -> None:
        """``place`` is DEVICE:PORT:GID_INDEX."""
        device, *numbers = place.split(":")
        self._port, self._gid_index = map(int, numbers)
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._timeout_s = timeout_s
        self._context = Context(name=device)
        self._domain, self._queue = PD(self._context), CQ(self._context, 4 * _SLOTS, None, None, 0)
        self._buffers = torch.zeros(_SLOTS + 1, _PIECE_BYTES, dtype=torch.uint8)
        self._memory = MR(self._domain, self._buffers.nbytes, _LOCAL_WRITE, address=self._buffers.data_ptr())
        self._statuses: Counter[str] = Counter()
        self._sending = self._arrived = self._taken = 0
        self._out, self._in = self._pair(), self._pair()
        port = self._context.query_port(self._port)
        self.network = "RoCE" if port.link_layer == _ETHERNET else "IB"
        gid = str(self._context.query_gid(self._port, self._gid_index))
        own = {"lid": port.lid, "gid": gid, "mtu": port.active_mtu, "in": self._in.qp_num, "out": self._out.qp_num}
        cards: list[Any] = [None] * self._ranks
        dist.all_gather_object(cards, own)
        mtu = min(card["mtu"] for card in cards)
        for pair, peer, far_end in [(self._out, self._rank - 1, "in"), (self._in, self._rank + 1, "out")]:
            card = cards[peer % self._ranks]
            self._connect(pair, card, card[far_end], mtu, ib_timeout, retry_count)
        for slot in range(_SLOTS):
            self._offer(slot)
        dist.barrier()

    def all_reduce(self, numbers: Tensor) -> Tensor:
        ring.all_reduce(numbers, self._rank, self._ranks, self._shift)
        return numbers

    def report(self) -> None:
        report(completions=self._statuses)

    def _pair(self) -> QP:
        room = QPCap(max_send_wr=2, max_recv_wr=_SLOTS)
        return QP(self._domain, QPInitAttr(qp_type=_RC, scq=self._queue, rcq=self._queue, cap=room, sq_sig_all=1))

    def _connect(self, pair: QP, card: dict[str, Any], number: int, mtu: int, timeout: int, retries: int) -> None:
        route = GlobalRoute(dgid=GID(card["gid"]), sgid_index=self._gid_index, hop_limit=64)
        settings = QPAttr(port_num=self._port, path_mtu=mtu)
        settings.ah_attr = AHAttr(dlid=card["lid"], port_num=self._port, is_global=self.network == "RoCE", gr=route)
        settings.dest_qp_num, settings.max_rd_atomic, settings.max_dest_rd_atomic = number, 1, 1
        settings.timeout, settings.retry_cnt = timeout, retries
        settings.min_rnr_timer, settings.rnr_retry = 12, _WAIT_FOR_EVER
        pair.to_rts(settings)

    def _span(self, slot: int, size: int) -> dict[str, Any]:
        return {"wr_id": slot, "num_sge": 1, "sg": [SGE(self._buffers[slot].data_ptr(), size, self._memory.lkey)]}

    def _offer(self, slot: int) -> None:
        self._in.post_recv(RecvWR(**self._span(slot, _PIECE_BYTES)))

    def _shift(self, given: Tensor, count: int) -> Tensor:
        result = given.new_empty(count)
        outgoing, incoming = (
            [*torch.split(each.view(torch.uint8), _PIECE_BYTES)] if len(each) else [] for each in (given, result)
        )
        deadline = time.monotonic() + self._timeout_s
        while outgoing or incoming or self._sending:
            if outgoing and not self._sending:
                piece = outgoing.pop(0)
                self._buffers[_SLOTS, : len(piece)] = piece
                self._out.post_send(SendWR(**self._span(_SLOTS, len(piece))))
                self._sending = 1
            elif incoming and self._taken < self._arrived:
                piece, slot = incoming.pop(0), self._taken % _SLOTS
                piece.copy_(self._buffers[slot, : len(piece)])
                self._offer(slot)
                self._taken += 1
            else:
                self._poll(deadline)
        return result

    def _poll(self, deadline: float) -> None:
        began = time.monotonic()
        while not (completions := self._queue.poll()[1]):
            if time.monotonic() > deadline:
                self.report()
                raise TimeoutError(f"Timed out waiting {self._timeout_s * 1000:.0f}ms for an all-reduce over verbs")
            time.sleep(min(max((time.monotonic() - began) / 4, _LEAST_PAUSE_S), _MOST_PAUSE_S))
        status = completions[0].status
        name = _STATUSES.get(status, f"status {status}")
        self._statuses[name] += 1
        is_send = completions[0].wr_id == _SLOTS
        if status:
            self.report()
            what = f"send to rank {(self._rank - 1) % self._ranks}" if is_send else "receive"
            raise ConnectionError(f"a {what} completed with {name} ({status})")
        self._sending -= is_send
        self._arrived += not is_send
