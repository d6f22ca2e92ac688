"""Copies stdio to and from the abstract socket `sys.argv[1]`: a sandboxed agent's MCP server.

It runs inside the sandbox, so it imports nothing of corral's.
"""

import os
import socket
import sys
import threading

_CHUNK_BYTES = 64 << 10


def copy_requests(server: socket.socket) -> None:
    while data := os.read(0, _CHUNK_BYTES):
        server.sendall(data)
    server.shutdown(socket.SHUT_WR)


def copy_responses(server: socket.socket) -> None:
    while data := server.recv(_CHUNK_BYTES):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(f"\0{sys.argv[1]}")
    threading.Thread(target=copy_requests, args=(connection,), daemon=True).start()
    copy_responses(connection)
