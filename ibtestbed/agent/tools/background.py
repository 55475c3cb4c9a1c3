"""``background start NAME SECONDS -- COMMAND``, ``show NAME``, ``stop NAME [-- COMMAND]``: a fault that is a process.

The command is run again whenever it ends, since its peer on another host may not be there yet. Whatever happens to
the agent, it is killed a little after its time. ``stop`` may be given a command that tidies up after it.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess

from ..folder import Folder, try_lock, wait_for
from ..steps import StepError, must
from .layers import split_command

_GRACE_S = 30
_AGAIN = 'echo $PPID >"$0"; while :; do "$@" >"$0.log" 2>&1; sleep 0.05; done'


def main(folder: Folder, verb: str, name: str, *words: str) -> None:
    seconds, command = split_command(words)
    (folder.root / "background").mkdir(exist_ok=True, mode=0o700)
    pid, log = (folder.root / "background" / f"{name}{suffix}" for suffix in ("", ".log"))
    # The processes keep the file locked, so the id in it is never one that has been used again.
    with pid.open("ab") as lock:
        is_running = not try_lock(lock)
        if verb == "show":
            print("running" if is_running else "absent")
            print(log.read_text(errors="replace")[-4000:] if is_running and log.exists() else "")
        elif verb == "start" and not is_running:
            lock.truncate(0)
            log.unlink(missing_ok=True)
            argv = ["timeout", "--signal=KILL", f"{float(seconds[0]) + _GRACE_S}", "sh", "-c", _AGAIN, str(pid)]
            quiet = subprocess.DEVNULL
            subprocess.Popen(
                [*argv, *command], stdout=quiet, stderr=quiet, cwd="/", start_new_session=True, pass_fds=[lock.fileno()]
            )
        elif verb == "stop":
            if is_running and wait_for(pid.read_bytes, 5):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(int(pid.read_bytes()), signal.SIGKILL)
            if not wait_for(lambda: try_lock(lock), 4):
                raise StepError("its processes did not end")
            if command:
                must(command)
