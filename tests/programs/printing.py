"""A job that only prints, in one of several ways."""

import os
import sys
import time
from pathlib import Path

way = sys.argv[1]
if os.environ["RANK"] != "0":
    sys.exit()
if way == "stuck":
    for step in range(1, 11):
        print(f"step {step}")
        time.sleep(0.02)
    is_stuck = Path(sys.argv[2]).exists()
    while is_stuck:
        print(f"WARN: peer not ready at {time.time()}, retrying")
elif way == "gigabyte":
    print("the settings")
    for step in range(1, 201):
        print(f"step {step}")
        sys.stdout.write(("y" * 999 + "\n") * 5000)
    sys.exit("ValueError: the last words")
elif way == "bar":
    from tqdm import tqdm

    for _ in tqdm(range(4), desc="step"):
        time.sleep(0.3)
else:
    rate, steps, began = int(way), int(sys.argv[2]), time.monotonic()
    for step in range(1, steps + 1):
        time.sleep(max(0, began + step / rate - time.monotonic()))
        print(f"step {step}")
