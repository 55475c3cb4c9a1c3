"""The twin's control socket, which the ``ibtwin`` command talks to."""

import json
import socketserver
import threading
from collections.abc import Callable

from ibtestbed.errors import IbtestbedError, InputError
from ibtestbed.labs.twin import layout
from ibtestbed.labs.twin.wire import Wire

_USAGE = "usage: ibtwin status | loss add NAME NODE:PORT FRACTION | loss show NAME | loss remove NAME"


def serve(wire: Wire, status: Callable[[], object]) -> None:
    def answer(arguments: list[str]) -> str:
        match arguments:
            case ["status"]:
                return json.dumps(status())
            case ["loss", "add", name, port, rate]:
                wire.add_loss(name, port, float(rate))
                return "added"
            case ["loss", "show", name]:
                return wire.losses().get(name, "none")
            case ["loss", "remove", name]:
                wire.remove_loss(name)
                return "removed"
        raise InputError(_USAGE)

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            try:
                code, text = 0, answer(self.rfile.read().decode().split("\0"))
            except IbtestbedError as error:
                code, text = error.exit_code, str(error)
            except ValueError:
                code, text = InputError.exit_code, _USAGE
            self.wfile.write(f"{code} {text}\n".encode())

    class Server(socketserver.ThreadingUnixStreamServer):
        daemon_threads = True
        request_queue_size = 64

    threading.Thread(target=Server(str(layout.CONTROL_SOCKET), Handler).serve_forever, daemon=True).start()
