"""An ACP agent that logs its own actions. Run as `python -I -S agent.py ROOT [MODE]`.

A prompt is a `records.Script` as JSON. Each action is appended to ROOT/agents.jsonl as a
`records.AgentAction`.

| MODE | the program is |
| `setup` | a worktree's setup script |
| `check NAME N` | the `--verify` command of the script NAME. Its first N runs fail |
| `exclusive` | an agent that no other process of its key may overlap, as in a fallback |
"""

import fcntl
import json
import os
import select
import signal
import sys
import time
from typing import Any

LIFETIME_S = 3600  # bounds the leak if the test is killed before its cleanup
OUTAGE_DURATION_S = 0.3
ROOT = sys.argv[1]
START_DIRECTORY = os.getcwd()
AGENT_ID = os.environ.get("CORRAL_AGENT", "")
CONVERSATION_PATH = f"{ROOT}/locks/{AGENT_ID}.conversation"  # the scripts that it has acted on


def get_process_identity() -> str:
    with open("/proc/self/stat") as file:
        start_ticks = file.read().rpartition(") ")[2].split()[19]
    return f"{os.getpid()}@{start_ticks}@{os.readlink('/proc/self/ns/pid')}"


def log_action(kind: str, name: str, path: str = "") -> None:
    action = {"kind": kind, "name": name, "agent": AGENT_ID, "process": get_process_identity()}
    action["keeper"] = os.path.basename(os.environ.get("CORRAL_KEEPER", ""))
    action["path"] = path or START_DIRECTORY
    with open(f"{ROOT}/agents.jsonl", "ab", buffering=0) as file:
        file.write(b"\n%b\n" % json.dumps(action | {"time": time.monotonic()}).encode())


def send_message(**message: object) -> None:
    os.write(1, json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


def send_chunk(text: str) -> None:
    update = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": text}}
    send_message(method="session/update", params={"sessionId": AGENT_ID, "update": update})


def fork_detached_child() -> None:
    """Double-fork a child that has its own session and ignores SIGTERM."""
    parent = get_process_identity()
    if intermediate_pid := os.fork():
        os.waitpid(intermediate_pid, 0)
        return
    os.setsid()
    if not os.fork():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        log_action("forked", parent)
        time.sleep(LIFETIME_S)
    os._exit(0)


def write_file(name: str, kind: str) -> None:
    """Make an uncommitted change, and record it unless the disk is full or git fails."""
    path = kind if kind == "modified" else f"{name}.{kind}"
    try:
        with open(path, "a") as file:
            file.write(f"\n{name}\n")
    except OSError:
        return
    if kind == "staged":
        if os.spawnlp(os.P_WAIT, "git", "git", "add", path):
            return
        os.unlink(path)  # the index now has the only copy
    log_action("wrote", name, f"{START_DIRECTORY}/{path}")


def run_setup() -> None:
    key = os.environ.get("CHAOS_KEY", "")
    log_action("setup_started", key)
    if duration_s := float(os.environ.get("CHAOS_SETUP_S", "0")):
        fork_detached_child()
        time.sleep(duration_s)
    log_action("setup_ended", key)


def increment_counter(name: str) -> int:
    """Return the previous value of a counter that outlives this process."""
    with open(f"{ROOT}/locks/{name}", "ab") as file:
        return file.tell() + file.write(b".") - 1


def run_check(name: str, failure_count: int) -> None:
    has_failed = increment_counter(f"{name}.checks") < failure_count
    log_action("check_failed" if has_failed else "check_passed", name)
    sys.exit(int(has_failed))


def parse_prompt(text: str) -> tuple[dict[str, Any], bool]:
    """Return the script that `text` holds or refers to, and whether `text` is a follow-up."""
    if text.startswith("{"):  # a handover follows the script
        script, end = json.JSONDecoder().raw_decode(text)
        return script, end < len(text)
    try:
        with open(CONVERSATION_PATH) as file:
            return json.loads(file.readlines()[-1]), True
    except FileNotFoundError:
        log_action("orphaned", os.environ["CHAOS_KEY"])
        raise


class Agent:
    def __init__(self) -> None:
        self.ignores_stop = False
        self.is_canceled = False
        self.input_buffer = b""

    def read_messages(self, timeout_s: float) -> None:
        if not select.select([0], [], [], timeout_s)[0]:
            return
        if not (data := os.read(0, 65536)):
            time.sleep(LIFETIME_S if self.ignores_stop else 0)
            os._exit(0)
        self.input_buffer += data
        while b"\n" in self.input_buffer:
            line, _, self.input_buffer = self.input_buffer.partition(b"\n")
            self.handle_message(json.loads(line))

    def handle_message(self, message: dict[str, Any]) -> None:
        result: dict[str, object] = {}
        match message["method"]:
            case "initialize":
                result = {"protocolVersion": 1, "agentCapabilities": {"loadSession": True}}
            case "session/new":
                result = {"sessionId": AGENT_ID}
            case "session/prompt":
                if not self.handle_prompt(message["params"]["prompt"][0]["text"]):
                    data = {"resetsAt": time.time() + OUTAGE_DURATION_S}
                    return send_message(id=message["id"], error={"code": 429, "data": data})
                result = {"stopReason": "cancelled" if self.is_canceled else "end_turn"}
            case "session/cancel":
                self.is_canceled = not self.ignores_stop
        if "id" in message:
            send_message(id=message["id"], result=result)

    def handle_prompt(self, text: str) -> bool:
        """Return False if the turn ends in an outage."""
        script, is_follow_up = parse_prompt(text)
        name, outages = script["name"], script["outages"]
        index = increment_counter(f"{name}.turns") if outages else 0
        outage = outages[index] if index < len(outages) else "none"
        if outage != "before_output":
            log_action("followed_up" if is_follow_up else "prompted", name)
            with open(CONVERSATION_PATH, "a") as file:
                file.write(json.dumps(script) + "\n")
            self.start_work(script)
        if outage == "none":
            self.finish_turn(script)
            return True
        if outage == "after_output":
            send_chunk("partial ")
        log_action("outage", name)
        return False

    def start_work(self, script: dict[str, Any]) -> None:
        self.is_canceled, self.ignores_stop = False, script["ignores_stop"]
        signal.signal(signal.SIGTERM, signal.SIG_IGN if self.ignores_stop else signal.SIG_DFL)
        if script["forks_child"]:
            fork_detached_child()
        if os.path.exists(".git"):
            write_file(script["name"], script["file_kind"])

    def finish_turn(self, script: dict[str, Any]) -> None:
        child_pids = [os.posix_spawn(argv[0], argv, os.environ) for argv in script["commands"]]
        while child_pids and not self.is_canceled:
            self.read_messages(0.02)
            child_pids = [pid for pid in child_pids if not os.waitpid(pid, os.WNOHANG)[0]]
        for chunk in script["chunks"]:
            deadline = time.monotonic() + script["pause_s"]
            while not self.is_canceled and (remaining_s := deadline - time.monotonic()) > 0:
                self.read_messages(remaining_s)
            if self.is_canceled:
                break
            send_chunk(chunk)
        log_action("answered", script["name"])


def main() -> None:
    signal.alarm(LIFETIME_S)
    if sys.argv[2:] == ["setup"]:
        return run_setup()
    if sys.argv[2:3] == ["check"]:
        return run_check(sys.argv[3], int(sys.argv[4]))
    log_action("started", os.environ["CHAOS_KEY"])
    # Forked children inherit the lock, so it is held until the whole previous tree has exited.
    lock_name = os.environ["CHAOS_KEY"] if sys.argv[2:] == ["exclusive"] else AGENT_ID
    lock_fd = os.open(f"{ROOT}/locks/{lock_name}", os.O_RDWR | os.O_CREAT)
    try:
        fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        log_action("overlapped", os.environ["CHAOS_KEY"])
    agent = Agent()
    while True:
        agent.read_messages(LIFETIME_S)


if __name__ == "__main__":
    main()
