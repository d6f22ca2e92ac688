"""Copies bytes in both directions between two blocking sockets."""

import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress

CHUNK_BYTES = 64 << 10
_LINGER_WITH_RESET = struct.pack("ii", 1, 0)


def start_thread[*Arguments](
    function: Callable[[*Arguments], None], *arguments: *Arguments
) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def relay_streams(
    client: socket.socket,
    server: socket.socket,
    early_upload: bytes = b"",
    early_download: bytes = b"",
) -> None:
    """Return when both directions have ended. A half-close and a reset are passed on."""
    upload_thread = start_thread(_copy_stream, client, server, early_upload)
    _copy_stream(server, client, early_download)
    upload_thread.join()


def reset_stream(stream: socket.socket) -> None:
    """Wake the reader of `stream`, and make `close` send a reset, which is not mistaken for EOF."""
    with suppress(OSError):
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER_WITH_RESET)
        stream.shutdown(socket.SHUT_RD)


def _copy_stream(source: socket.socket, destination: socket.socket, early_data: bytes) -> None:
    try:
        if early_data:  # even an empty send would consume a pending reset
            destination.sendall(early_data)
        while chunk := source.recv(CHUNK_BYTES):
            destination.sendall(chunk)
        destination.shutdown(socket.SHUT_WR)
    except OSError:
        reset_stream(destination)
