"""Runs workloads' ranks as forks of one process, so that PyTorch is imported once.

Each line of stdin is a JSON list of a rank count and arguments. The answer has each rank's exit code and output.
`reference` is the same training in one process, with no torch.distributed.
"""

import importlib
import json
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "workloads"))

import fingerprint
import models
import networks
import torch
import torch._dynamo
import train


def reference():
    torch.set_num_threads(1)
    options = train.read_options()
    data = models.examples_for(options)
    model = models.build(options, data)
    optimizer = models.optimizer(options.model, model, None)
    order = torch.Generator().manual_seed(options.seed)
    for _ in range(options.steps):
        inputs, labels = data.draw(options.batch_size, order)
        optimizer.zero_grad()
        networks.loss(model(inputs), labels).backward()
        optimizer.step()
    scores = train.evaluation(train.score(model, data.held_out_inputs, data.held_out_labels), data)
    print(json.dumps(scores | fingerprint.describe(model.parameters())))


def start(port, rank, ranks, argv, output):
    if pid := os.fork():
        return pid
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "RANK": rank, "WORLD_SIZE": ranks}
    os.environ.update({name: str(value) for name, value in meeting.items()})
    sys.argv = argv
    code = 0
    try:
        reference() if argv[0] == "reference" else importlib.import_module(argv[0]).main()
    except SystemExit as stop:
        code = stop.code
    except BaseException:
        sys.excepthook(*sys.exc_info())
        code = 1
    sys.stdout.flush()
    os._exit(code)


for port, line in enumerate(sys.stdin, 20000):
    ranks, *argv = json.loads(line)
    outputs = [tempfile.TemporaryFile("w+") for _ in range(ranks)]  # noqa: SIM115
    pids = [start(port, rank, ranks, argv, output) for rank, output in enumerate(outputs)]
    codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    print(json.dumps([codes, [output.seek(0) or output.read() for output in outputs]]), flush=True)
