"""The ACP agent of every benchmark. Run as `python -S agent.py STATE_DIR`.

It does minimal work, so that the driver dominates the measurement. A prompt's last line is:

    say TEXT      send TEXT as one chunk
    stream N      send N chunks of 100 bytes
    block         send "ready", then wait for session/cancel
    hang          send "ready", then ignore session/cancel, SIGTERM and EOF on stdin
    connect HOST  ask the proxy in https_proxy for a tunnel, and send the status code
    limit TIME    before the Unix time TIME, answer with a rate limit; then send the current time

Each prompt is appended to STATE_DIR/prompts.log, and each pid to STATE_DIR/starts.log.
"""

import json
import os
import signal
import sys
import time
lazy import socket

HANG_DURATION_S = 600


def append_log(name: str, line: str) -> None:
    with open(os.path.join(sys.argv[1], name), "a") as file:
        file.write(line + "\n")


def send_message(**message: object) -> None:
    sys.stdout.buffer.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
    sys.stdout.buffer.flush()


def send_chunk(session_id: str, text: str) -> None:
    update = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": text}}
    send_message(method="session/update", params={"sessionId": session_id, "update": update})


def request_tunnel(target: str) -> str:
    host, port = os.environ["https_proxy"].removeprefix("http://").split(":")
    with socket.create_connection((host, int(port))) as stream:
        stream.sendall(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n".encode())
        return stream.recv(100).split()[1].decode()


def run_turn(session_id: str, prompt: str) -> bool:
    """Return whether the turn has ended."""
    append_log("prompts.log", prompt)
    command, _, argument = prompt.partition(" ")
    if command == "hang":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        send_chunk(session_id, "ready")
        time.sleep(HANG_DURATION_S)
    elif command == "stream":
        for _ in range(int(argument)):
            send_chunk(session_id, "x" * 100)
    elif command == "connect":
        send_chunk(session_id, request_tunnel(argument))
    elif command == "limit":
        send_chunk(session_id, str(time.time()))
    else:
        send_chunk(session_id, "ready" if command == "block" else argument)
    return command != "block"


def main() -> None:
    append_log("starts.log", str(os.getpid()))
    pending_prompt_ids = {}
    for line in sys.stdin.buffer:
        message = json.loads(line)
        method, request_id = message.get("method"), message.get("id")
        params = message.get("params") or {}
        session_id = params.get("sessionId", "")
        if method == "initialize":
            capabilities = {"agentCapabilities": {"loadSession": True}, "authMethods": []}
            send_message(id=request_id, result={"protocolVersion": 1, **capabilities})
        elif method == "session/new":
            send_message(id=request_id, result={"sessionId": os.urandom(8).hex()})
        elif method == "session/load":
            send_message(id=request_id, result={})
        elif method == "session/prompt":
            text = "\n".join(part.get("text", "") for part in params["prompt"])
            prompt = text.strip().split("\n")[-1]
            if prompt.startswith("limit ") and (reset_at := float(prompt[6:])) > time.time():
                error = {"code": -32003, "message": "Rate limit", "data": {"resetsAt": reset_at}}
                send_message(id=request_id, error=error)
            elif run_turn(session_id, prompt):
                send_message(id=request_id, result={"stopReason": "end_turn"})
            else:
                pending_prompt_ids[session_id] = request_id
        elif method == "session/cancel" and session_id in pending_prompt_ids:
            send_message(id=pending_prompt_ids.pop(session_id), result={"stopReason": "cancelled"})
        elif method and request_id is not None:
            send_message(id=request_id, error={"code": -32601, "message": "Method not found"})


if __name__ == "__main__":
    main()
