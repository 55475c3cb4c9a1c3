"""Imports PyTorch once, then forks a rank for each request. A trial then starts in a fraction of a second.

Its stdin is a listening Unix socket. A request is one byte that carries four descriptors (stdout, stderr, and
the network and UTS namespaces to join), then a line of JSON with ``argv`` and ``env``. The answer is a line with
the rank's process id, and later its exit code. A rank is killed when its connection closes, and the server ends
when the last idle one does.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
from pathlib import Path
from typing import NoReturn

# DistributedDataParallel imports torch._dynamo on first use, which takes longer than torch itself.
PRELOAD = ["torch", "torch._dynamo", "torch.distributed", "sklearn.datasets", "sklearn.model_selection"]
PR_SET_PDEATHSIG = 1
LIBC = ctypes.CDLL(None, use_errno=True)


def become_rank(argv: list[str], env: dict[str, str], handles: list[int], yielding: bool) -> NoReturn:
    code = 1
    try:
        LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        os.setpgid(0, 0)  # Not setsid, which would leave the autogroup and so regain full priority.
        os.dup2(handles[0], 1)
        os.dup2(handles[1], 2)
        for kind, handle in zip(("net", "uts"), handles[2:]):
            if os.fstat(handle).st_ino != Path("/proc/self/ns", kind).stat().st_ino and LIBC.setns(handle, 0):
                raise OSError(ctypes.get_errno(), f"cannot join the node's {kind} namespace")
        if yielding:
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        os.environ.update(env)
        sys.argv = argv
        runpy.run_path(argv[0], run_name="__main__")
        code = 0
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def supervise(link: socket.socket, handles: list[int], yielding: bool) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request = json.loads(link.makefile("rb").readline())
    rank = os.fork()
    if rank == 0:
        link.close()
        become_rank(request["argv"], request["env"], handles, yielding)
    for handle in handles:
        os.close(handle)
    link.sendall(b"%d\n" % rank)

    def kill_on_close() -> None:
        with contextlib.suppress(OSError):
            link.recv(1)
        os.kill(rank, signal.SIGKILL)

    threading.Thread(target=kill_on_close, daemon=True).start()
    # Left unreaped, the rank keeps its id from being reused while its group is killed.
    ending = os.waitid(os.P_PID, rank, os.WEXITED | os.WNOWAIT)
    assert ending
    with contextlib.suppress(ProcessLookupError):
        os.killpg(rank, signal.SIGKILL)
    link.sendall(b"%d" % (ending.si_status if ending.si_code == os.CLD_EXITED else -ending.si_status))


def main() -> None:
    yielding = "--yield" in sys.argv
    listener = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # As torchrun does.
    for module in PRELOAD:
        importlib.import_module(module)
    if yielding:
        with contextlib.suppress(OSError):
            Path("/proc/self/autogroup").write_text("19")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    idle = [listener.accept()[0]]
    while idle or select.select([listener], [], [], 0)[0]:
        for link in select.select([listener, *idle], [], [])[0]:
            if link is listener:
                idle.append(listener.accept()[0])
                continue
            idle.remove(link)
            handles = socket.recv_fds(link, 1, 4)[1]
            if handles and os.fork() == 0:
                try:
                    for other in (listener, *idle):
                        other.close()
                    supervise(link, handles, yielding)
                finally:
                    os._exit(0)
            for handle in handles:
                os.close(handle)
            link.close()
    os._exit(0)  # Unloading torch takes a second.


if __name__ == "__main__":
    main()
