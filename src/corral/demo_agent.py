"""The `demo` provider: an ACP agent with no model, key or network.

It echoes an ordinary prompt. A prompt's first word can select another behaviour:

    say TEXT            answer with exactly TEXT
    work [SECONDS]      hash data in a tool call that reports progress (1 s), then answer
    dawdle [SECONDS]    do nothing (60 s), but obey a cancel
    resist              ignore a cancel, the end of stdin and SIGTERM, and start a detached
                        child that ignores SIGTERM too. Both exit after five minutes
    ask                 request permission, and report the decision
    write-file PATH TEXT
                        request permission to edit, and then write the line TEXT to PATH
    fail                end the turn with an error

It runs as `python -I -S demo_agent.py`, so it imports only the standard library.
"""

import json
import os
import signal
import sys
import threading
import time
lazy import hashlib
lazy import subprocess
lazy from typing import Any

type Json = dict[str, Any]

RESIST_TIMEOUT_S = 300
MAX_SECONDS = 86400
WORK_STEP_COUNT = 5
MAX_ECHO_CHARS = 200
METHOD_NOT_FOUND = -32601
INTERNAL_ERROR = -32603

_stdout_lock = threading.Lock()


def send_message(**message: object) -> None:
    line = json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n"
    with _stdout_lock:
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()


def parse_seconds(argument: str, default: float) -> float | None:
    """Return None if `argument` is not a duration: "work on the parser" is an ordinary prompt."""
    try:
        value = float(argument or default)
    except ValueError:
        return None
    return value if 0 <= value <= MAX_SECONDS else None


class Turn:
    """One prompt. A slow turn runs on a thread, so that the main thread can read a cancel."""

    def __init__(self, request_id: object, session_id: str) -> None:
        self._request_id = request_id
        self._session_id = session_id
        self._canceled = threading.Event()
        self._pending_write: tuple[str, str] | None = None  # a path and its text
        self.id = os.urandom(8).hex()  # also the id of its tool call and permission request

    def start(self, prompt: str) -> None:
        command, rest = [*prompt.split(maxsplit=1), "", ""][:2]
        match command.lower(), rest.strip():
            case "say", _:
                self._finish_turn(rest)
            case "work", argument if (duration_s := parse_seconds(argument, 1)) is not None:
                threading.Thread(target=self._hash_data, args=[duration_s], daemon=True).start()
            case "dawdle", argument if (duration_s := parse_seconds(argument, 60)) is not None:
                threading.Thread(target=self._wait_idle, args=[duration_s], daemon=True).start()
            case "resist", "":
                self._ignore_stop()
            case "ask", "":
                self._request_permission(title="Pretend to run a command", kind="execute")
            case "write-file", argument if argument:
                name, _, text = argument.partition("\n")[0].partition(" ")
                self._pending_write = (path := os.path.abspath(name), text)
                locations = [{"path": path}]
                self._request_permission(title=f"Write {name}", kind="edit", locations=locations)
            case "fail", "":
                error = {"code": INTERNAL_ERROR, "message": "The demo agent failed, as asked."}
                self._send_response(error=error)
            case _:
                echo = prompt if len(prompt) <= MAX_ECHO_CHARS else prompt[:MAX_ECHO_CHARS] + "…"
                self._send_text("I am corral's demo agent, and have no model. ")
                self._finish_turn(f"You said: {echo}")

    def cancel(self) -> None:
        self._canceled.set()

    def handle_permission_response(self, response: Json) -> None:
        outcome = response.get("result", {}).get("outcome", {})
        is_allowed = outcome.get("optionId") == "allow"
        answer = "Permission was granted." if is_allowed else "Permission was refused."
        status = "completed" if is_allowed else "failed"
        if is_allowed and self._pending_write:
            path, text = self._pending_write
            try:
                with open(path, "w", encoding="utf-8") as file:
                    file.write(f"{text}\n")
                answer = f"I wrote {os.path.basename(path)}."
            except (OSError, ValueError) as error:
                answer, status = f"I could not write the file: {error}", "failed"
        self._update_tool_call("tool_call_update", status=status)
        self._finish_turn(answer)

    def _hash_data(self, duration_s: float) -> None:
        self._update_tool_call(
            "tool_call", title="Hash some data", kind="execute", status="in_progress"
        )
        digest = hashlib.sha256()
        for step in range(1, WORK_STEP_COUNT + 1):
            if self._canceled.wait(duration_s / WORK_STEP_COUNT):
                self._update_tool_call("tool_call_update", status="failed")
                break
            digest.update(bytes(1 << 20))
            progress = {"type": "text", "text": f"{step} of {WORK_STEP_COUNT} MiB"}
            self._update_tool_call(
                "tool_call_update",
                status="completed" if step == WORK_STEP_COUNT else "in_progress",
                content=[{"type": "content", "content": progress}],
            )
        self._finish_turn(
            f"The SHA-256 of {WORK_STEP_COUNT} MiB of zeros starts {digest.hexdigest()[:12]}."
        )

    def _wait_idle(self, duration_s: float) -> None:
        self._send_text(f"Dawdling for {duration_s:g} s. ")
        self._canceled.wait(duration_s)
        self._finish_turn("Done.")

    def _ignore_stop(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the child inherits this
        child = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", f"import time; time.sleep({RESIST_TIMEOUT_S})"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._send_text(
            f"I will not stop (pid {os.getpid()}), nor will my child (pid {child.pid})."
        )
        time.sleep(RESIST_TIMEOUT_S)
        sys.exit("The demo agent's `resist` command timed out.")

    def _request_permission(self, **fields: object) -> None:
        call = {**fields, "status": "pending"}
        self._update_tool_call("tool_call", **call)
        params = {
            "sessionId": self._session_id,
            "toolCall": {"toolCallId": self.id, **call},
            "options": [
                {"optionId": "allow", "name": "Allow", "kind": "allow_once"},
                {"optionId": "reject", "name": "Reject", "kind": "reject_once"},
            ],
        }
        send_message(id=self.id, method="session/request_permission", params=params)

    def _finish_turn(self, text: str) -> None:
        if self._canceled.is_set():
            self._send_response(result={"stopReason": "cancelled"})
        else:
            self._send_text(text)
            self._send_response(result={"stopReason": "end_turn"})

    def _send_response(self, **response: object) -> None:
        send_message(id=self._request_id, **response)

    def _send_text(self, text: str) -> None:
        self._send_update(
            sessionUpdate="agent_message_chunk", content={"type": "text", "text": text}
        )

    def _update_tool_call(self, update_type: str, **fields: object) -> None:
        self._send_update(sessionUpdate=update_type, toolCallId=self.id, **fields)

    def _send_update(self, **update: object) -> None:
        send_message(
            method="session/update", params={"sessionId": self._session_id, "update": update}
        )


def main() -> None:
    turns: dict[str, Turn] = {}  # the latest turn of each session
    for line in filter(bytes.strip, sys.stdin.buffer):
        message: Json = json.loads(line)
        request_id, params = message.get("id"), message.get("params") or {}
        session_id = params.get("sessionId", "")
        match message.get("method"):
            case "initialize":
                agent_info = {
                    "protocolVersion": 1,
                    "agentCapabilities": {"loadSession": True},
                    "agentInfo": {"name": "corral-demo", "version": "1"},
                    "authMethods": [],
                }
                send_message(id=request_id, result=agent_info)
            case "session/new":
                send_message(id=request_id, result={"sessionId": os.urandom(8).hex()})
            case "session/load":  # the agent stores no history to replay
                send_message(id=request_id, result={})
            case "session/prompt":
                turns[session_id] = Turn(request_id, session_id)
                turns[session_id].start(
                    "\n".join(part.get("text", "") for part in params["prompt"])
                )
            case "session/cancel" if session_id in turns:
                turns[session_id].cancel()
            case None:
                for turn in turns.values():
                    if turn.id == request_id:
                        turn.handle_permission_response(message)
            case method if request_id is not None:
                error = {"code": METHOD_NOT_FOUND, "message": f"Method not found: {method}"}
                send_message(id=request_id, error=error)


if __name__ == "__main__":
    main()
