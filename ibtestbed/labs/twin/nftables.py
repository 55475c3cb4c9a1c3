"""nftables, through its library: starting ``nft`` would delay an injection by tens of milliseconds."""

import ctypes
import json
from typing import Any

from ibtestbed.errors import LabError

_OUTPUT_JSON = 1 << 4


class Nftables:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._library = library = ctypes.CDLL("libnftables.so.1")
        library.nft_ctx_new.restype = ctypes.c_void_p
        library.nft_ctx_get_output_buffer.restype = library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
        self._context = ctypes.c_void_p(library.nft_ctx_new(0))
        library.nft_ctx_buffer_output(self._context)
        library.nft_ctx_buffer_error(self._context)
        library.nft_ctx_output_set_flags(self._context, _OUTPUT_JSON)

    def run(self, script: str) -> bytes:
        failed = self._library.nft_run_cmd_from_buffer(self._context, script.encode())
        output, complaint = (
            read(self._context) or b""
            for read in (self._library.nft_ctx_get_output_buffer, self._library.nft_ctx_get_error_buffer)
        )
        if failed:
            raise LabError(f"nftables refused: {complaint.decode(errors='replace').strip()}")
        return output

    def held(self, kind: str) -> list[dict[str, Any]]:
        """Each ``table`` or ``rule`` that the kernel has for bridges."""
        return [item[kind] for item in json.loads(self.run("list ruleset bridge"))["nftables"] if kind in item]
