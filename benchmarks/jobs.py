"""Measures the load generator's timing beside a plain loop's, how a job's start grows, and how fast its output is read.

The arguments may name some of the parts: load, start, output. With none, all are measured.
"""

import json
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from driver import Row, ibtestbed, measure_parts, sweeping_twin

RATE, DURATION_S, RUNS, TRIALS = 200, 20, 3, 3

# It answers after 20 ms, so that requests overlap, and writes down when each one came.
SERVER = """
import http.server, sys, time

arrivals = open(sys.argv[1], "w", buffering=1)

class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, wbufsize = "HTTP/1.1", -1

    def do_GET(self):
        arrivals.write(f"{time.monotonic()}\\n")
        time.sleep(0.02)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass

http.server.ThreadingHTTPServer.request_queue_size = 1024
http.server.ThreadingHTTPServer(("", 8000), Handler).serve_forever()
"""
PLAIN_LOAD = f"""
import socket, threading, time, urllib.request

while socket.socket().connect_ex(("node3-ib0", 8000)):
    time.sleep(0.1)
opener, start = urllib.request.build_opener(urllib.request.ProxyHandler({{}})), time.monotonic()
for place in range({RATE * DURATION_S}):
    time.sleep(max(0, start + place / {RATE} - time.monotonic()))
    threading.Thread(target=opener.open, args=("http://node3-ib0:8000/",)).start()
"""
# Its arguments are the number of its steps, and the kilobytes that it prints beside each.
PRINTER = """
import os, sys

chatter = ("y" * 999 + "\\n") * int(sys.argv[2])
for step in range(1, int(sys.argv[1]) + 1) if os.environ["RANK"] == "0" else ():
    sys.stdout.write(f"step {step}\\n{chatter}")
"""


def run(folder: Path, **campaign: object) -> list[dict[str, Any]]:
    file = folder.with_suffix(".yml")
    file.write_text(json.dumps({"name": folder.name, **campaign}))
    assert ibtestbed("run", file, "--out", folder).wait() == 0
    trials: list[dict[str, Any]] = json.loads((folder / "summary.json").read_bytes())["trials"]
    return trials


def lateness_p99_ms(arrivals: Path) -> float:
    """How long after its time a request reached the server, beyond the quickest one's way there."""
    times = np.sort(np.loadtxt(arrivals))[-RATE * DURATION_S :]
    late_s = times - np.arange(len(times)) / RATE
    return 1000 * float(np.percentile(late_s - late_s.min(), 99))


def measure_load(work: Path) -> list[Row]:
    (work / "server.py").write_text(SERVER)
    workload = {"name": "server", "nodes": ["node1", "node3"], "command": ["server.py", str(work / "own.txt")]}
    with sweeping_twin() as lab:
        run(work / "load", workload=workload | {"rate": RATE, "duration": f"{DURATION_S}s"})
        serving = [sys.executable, str(work / "server.py"), str(work / "plain.txt")]
        with subprocess.Popen(lab.hosts["node3"].command(serving)) as server:
            subprocess.run(lab.hosts["node1"].command([sys.executable, "-c", PLAIN_LOAD]), check=True)
            server.kill()
    own_ms, plain_ms = lateness_p99_ms(work / "own.txt"), lateness_p99_ms(work / "plain.txt")
    beside = f"a thread and a connection for each: {plain_ms:.2f} ms"
    name = f"a request against its time at {RATE}/s, p99"
    return [(name, f"{own_ms:.2f} ms", beside, f"{plain_ms / own_ms:.1f}x", "5 ms", own_ms <= 5)]


def measure_start(work: Path) -> list[Row]:
    """From the launch to the first step. A run's first trial also waits for the end of torch's import."""
    first_s: dict[int, list[float]] = {1: [], 4: []}
    later_s: dict[int, list[float]] = {1: [], 4: []}
    for turn in range(RUNS):
        for each in first_s:
            trials = run(work / f"start-{turn}-{each}", workload={"steps": 2, "ranks_per_node": each}, repeats=TRIALS)
            first_s[each].append(trials[0]["start_up_s"])
            later_s[each] += [trial["start_up_s"] for trial in trials[1:]]
    rows = []
    for name, times_s in [("a run's first trial", first_s), ("its later trials", later_s)]:
        four_s, sixteen_s = median(times_s[1]), median(times_s[4])
        figures = f"{sixteen_s:.2f} s", f"four: {four_s:.2f} s", f"{sixteen_s / four_s:.1f}x"
        rows.append((f"sixteen ranks start, in {name}", *figures, "2x", sixteen_s <= 2 * four_s))
    return rows


def printing_s(work: Path, steps: int, kilobytes: int) -> float:
    """How long a job takes that only prints. It waits whenever too much of its output is unread."""
    (work / "printer.py").write_text(PRINTER)
    command = ["printer.py", str(steps), str(kilobytes)]
    workload = {"name": "command", "nodes": ["node1", "node2"], "command": command, "metrics": {"step": r"^step (\d+)"}}
    [trial] = run(work / f"printing-{steps}", workload=workload)
    assert trial["steps"] == steps
    return float(trial["duration_s"])


def measure_output(work: Path) -> list[Row]:
    steps_per_s = 2_000_000 / printing_s(work, 2_000_000, 0)
    megabytes_per_s = 500 / printing_s(work, 500, 1000)
    return [
        ("printed steps that are read in a second", f"{steps_per_s:,.0f}", "", "", "10,000", steps_per_s >= 10_000),
        ("other output that is read in a second", f"{megabytes_per_s:.0f} MB", "", "", "", True),
    ]


PARTS = {"load": measure_load, "start": measure_start, "output": measure_output}


if __name__ == "__main__":
    measure_parts(PARTS, "Beside")
