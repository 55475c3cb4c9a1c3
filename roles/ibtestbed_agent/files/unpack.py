"""Puts each file of a JSON mapping on stdin, from names to base64, whole into a folder."""

import base64
import json
import os
import sys
from pathlib import Path

for name, content in json.load(sys.stdin).items():
    draft = Path(sys.argv[1], f".{name}.{os.getpid()}")
    with draft.open("wb") as file:
        file.write(base64.b64decode(content))
        file.flush()
        os.fsync(file.fileno())  # An undo after a power cut needs the agent.
    draft.replace(draft.with_name(name))
