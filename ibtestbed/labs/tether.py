"""A lab's daemon ends with its owner, who holds the other end of stdin and writes to it to let the lab stay up."""

import os
import threading


def end_with_owner() -> None:
    def wait() -> None:
        if not os.read(0, 1):
            os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
