"""An ACP agent that executes its prompt. Run as `python -I -S scripted_agent.py STATE_DIRECTORY`.

Each line of a prompt is a step. Other lines are ignored, so they can tag a prompt, and a prompt
with no step is answered "ok". After the last step, the turn ends with `end_turn`. A turn that
has sent no update by then sends one thought first, unless it has the step `empty`.

Output
    say TEXT            one chunk of text
    stream N            N chunks of 100 bytes
    flood               such chunks, until canceled
    tool TITLE          a tool call that completes
    open-tool TITLE     a tool call that never does
    ask [KIND]          request permission for a tool of that kind (execute), and output the kind of
                        the option that was chosen, or "cancelled"
    request METHOD      send that request, and output the response as JSON
    update JSON         any session update
    raw BYTES           write to stdout, with Python's escapes and no newline added
    stderr TEXT         write a line to stderr
    sh COMMAND          run it, and output its stdout
    env NAME            output the variable's value, or "unset"
    history             output the conversation's earlier prompts, as a JSON list
Waiting (a cancel ends the wait and the turn, unless it is ignored)
    gate NAME           wait until the test opens that gate
    sleep SECONDS
    hold                output "ready", then wait
Faults
    ignore EVENT...     from now on: cancel, sigterm, eof (of stdin), stdin (stop reading it)
    unresponsive        ignore cancel, sigterm and eof, then hold
    spawn KIND          start a child in a session of its own, with an empty environment:
                        detached (a double fork), stubborn (ignores SIGTERM), stopped (SIGSTOP),
                        forker (keeps forking), stdout (holds the agent's stdout open)
    escape              spawn detached, then hold
    forget              at "start": do not offer session/load
Optional features
    advertise NAME...   at "start": image, embeddedContext, fork, systemPrompt,
                        additionalDirectories, effort (low or high), steering (runs a steer's steps)
Ending (steps after `end` and `error` still run, after the response)
    empty               send no thought at the end
    end REASON [JSON]   answer with that stop reason, and any further fields
    error CODE MESSAGE  answer with a JSON-RPC error
    exit CODE
    close-stdout        and then wait
Follow-up prompts (this state survives a restart of the agent)
    next STEP;; STEP    queue these steps: they replace the conversation's next prompt. Each `next`
                        replaces one more prompt
    outage GATE [SECONDS [CODE]]
                        unless that gate is open, skip the other steps and answer with a rate limit
                        (or error CODE) that resets in SECONDS ("-": no reset time). The next prompt
                        that has no step continues from this step

`ScriptedAgents.queue_turn(steps)` replaces the next prompt of any conversation.
`ScriptedAgents.set_hook(event, steps)` runs steps at other events too: "start", "eof", and before
the agent handles "initialize", "session/new", "session/load", "session/prompt" or any other
method. `session/load` replays the conversation, as real agents do. Every process exits
within ten minutes.
"""

import codecs
import collections
import contextlib
import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

LIFETIME_S = 600
POLL_S = 0.005
STATE_DIRECTORY = Path(sys.argv[1])
PROMPT_CAPABILITIES = {"image", "embeddedContext"}
SESSION_CAPABILITIES = {"fork", "systemPrompt", "additionalDirectories"}
EFFORT_OPTION = {
    "id": "effort",
    "category": "thought_level",
    "options": [{"value": "low"}, {"value": "high"}],
}

# The children keep STATE_DIRECTORY in their argv, so that `find_processes` finds them.
CHILD_SOURCE = f"""
import os, signal, sys, time
kind, deadline = sys.argv[1], time.time() + {LIFETIME_S}
if kind == "detached" and os.fork():
    os._exit(0)
if kind in ("stubborn", "forker"):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.write(2, b"%d\\n" % os.getpid())
if kind == "stopped":
    os.kill(os.getpid(), signal.SIGSTOP)
while kind == "forker" and time.time() < deadline:
    if os.fork():
        os._exit(0)
    time.sleep(0.02)
time.sleep(max(0, deadline - time.time()))
"""

ignored_events = set()
capabilities = {"loadSession": True}
features = set()
scripts = {}  # each session's latest prompt
responses = {}  # a queue for each outgoing request, by id
request_ids = itertools.count()  # from 0, so that they overlap the client's, as real agents' do
stdout_lock = threading.Lock()


class Canceled(Exception):
    pass


class Outage(Exception):
    """Its argument is the JSON-RPC error."""


def append_log(name, value):
    with open(STATE_DIRECTORY / f"{name}.jsonl", "ab", buffering=0) as file:
        file.write(json.dumps(value).encode() + b"\n")


def write_stdout(data):
    with stdout_lock:
        try:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        except BrokenPipeError:
            if "eof" not in ignored_events:
                os._exit(0)


def send_message(**message):
    write_stdout(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


def read_hook(event):
    path = STATE_DIRECTORY / f"on-{event.replace('/', '-')}"
    return path.read_text() if path.exists() else ""


def read_conversation(session):
    path = STATE_DIRECTORY / f"session-{session}.jsonl"
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def push_steps(queue_name, text):
    (STATE_DIRECTORY / f"queue-{queue_name}-{time.time_ns()}").write_text(text)


def pop_steps(queue_name):
    for path in sorted(STATE_DIRECTORY.glob(f"queue-{queue_name}-*")):
        with contextlib.suppress(FileNotFoundError):  # another process has taken it
            return path.rename(STATE_DIRECTORY / f"taken-{path.name}").read_text()
    return None


class Script:
    """Runs steps on behalf of one message. Each `do_` method implements a step."""

    def __init__(self, message):
        self.request_id = message.get("id")
        self.params = message.get("params") or {}
        self.session = self.params.get("sessionId")
        self.canceled = threading.Event()
        self.needs_update = message.get("method") == "session/prompt"
        self.remaining_lines = collections.deque()

    def run(self, text):
        """Run the steps in `text`, and return whether it contains any."""
        has_steps = False
        self.remaining_lines = collections.deque(text.split("\n"))
        while self.remaining_lines:
            verb, _, argument = self.remaining_lines[0].partition(" ")
            if step := getattr(self, f"do_{verb}".replace("-", "_"), None):
                has_steps = True
                step(argument)
            self.remaining_lines.popleft()
        return has_steps

    def run_prompt(self, text):
        suspended_steps = pop_steps(f"{self.session}.suspended")
        queued_steps = None if suspended_steps else pop_steps(self.session) or pop_steps("any")
        try:
            if not self.run(queued_steps or text) and not self.run(suspended_steps or ""):
                self.do_say("ok")
        except Outage:
            push_steps(f"{self.session}.suspended", "\n".join(self.remaining_lines))
            raise

    def send_response(self, **response):
        request_id, self.request_id = self.request_id, None
        if request_id is not None:
            send_message(id=request_id, **response)

    def send_update(self, **update):
        self.needs_update &= update.get("content") == {"type": "text", "text": ""}
        send_message(method="session/update", params={"sessionId": self.session, "update": update})

    def send_chunk(self, text, role="agent"):
        self.send_update(
            sessionUpdate=f"{role}_message_chunk", content={"type": "text", "text": text}
        )

    def call_client(self, method, **params):
        request_id = next(request_ids)
        responses[request_id] = queue.SimpleQueue()
        send_message(id=request_id, method=method, params={"sessionId": self.session, **params})
        return responses[request_id].get()

    def do_say(self, text):
        if self.session:
            append_log(f"session-{self.session}", ["agent", text])
        self.send_chunk(text)

    def do_stream(self, count):
        for _ in range(int(count)):
            self.send_chunk("x" * 100)

    def do_flood(self, _):
        while True:
            self.do_stream(100)
            self.do_sleep(0)

    def do_tool(self, title):
        tool_call_id = self.do_open_tool(title)
        self.send_update(
            sessionUpdate="tool_call_update", toolCallId=tool_call_id, status="completed"
        )

    def do_open_tool(self, title):
        tool_call_id = os.urandom(4).hex()
        fields = {
            "toolCallId": tool_call_id,
            "title": title,
            "kind": "execute",
            "status": "in_progress",
        }
        self.send_update(sessionUpdate="tool_call", **fields)
        return tool_call_id

    def do_ask(self, kind):
        # The ids are opaque and the order is unusual, so a client must select by kind.
        kinds = ["reject_always", "allow_always", "reject_once", "allow_once"]
        options = [
            {"optionId": str(index), "name": name, "kind": name} for index, name in enumerate(kinds)
        ]
        kind = kind or "execute"
        tool = {"toolCallId": os.urandom(4).hex(), "title": f"scripted {kind}", "kind": kind}
        response = self.call_client("session/request_permission", toolCall=tool, options=options)
        outcome = response["result"]["outcome"]
        is_selected = outcome["outcome"] == "selected"
        self.do_say(kinds[int(outcome["optionId"])] if is_selected else outcome["outcome"])

    def do_request(self, method):
        self.do_say(json.dumps(self.call_client(method)))

    def do_update(self, update):
        self.send_update(**json.loads(update))

    def do_raw(self, escaped):
        write_stdout(codecs.decode(escaped.encode(), "unicode_escape").encode("latin-1"))

    def do_stderr(self, text):
        print(text, file=sys.stderr, flush=True)

    def do_sh(self, command):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        self.do_say(subprocess.run(command, shell=True, text=True, check=False, **pipes).stdout)

    def do_env(self, name):
        self.do_say(os.environ.get(name, "unset"))

    def do_history(self, _):
        prompts = [text for role, text in read_conversation(self.session) if role == "user"]
        self.do_say(json.dumps(prompts[:-1]))

    def do_gate(self, name):
        (STATE_DIRECTORY / f"gate-{name}.reached").touch()
        while not (STATE_DIRECTORY / f"gate-{name}.open").exists():
            self.do_sleep(POLL_S)

    def do_sleep(self, seconds):
        if self.canceled.wait(float(seconds)):
            raise Canceled

    def do_hold(self, _):
        self.do_say("ready")
        self.do_sleep(LIFETIME_S)

    def do_ignore(self, events):
        ignored_events.update(events.split())

    def do_unresponsive(self, _):
        self.do_ignore("cancel sigterm eof")
        self.do_hold("")

    def do_spawn(self, kind):
        child = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", CHILD_SOURCE, kind, STATE_DIRECTORY],
            stdin=subprocess.DEVNULL,
            stdout=None if kind == "stdout" else subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env={},
            start_new_session=True,
        )
        pid = int(child.stderr.readline())
        if kind == "stopped":
            os.waitpid(pid, os.WUNTRACED)
        elif kind in ("detached", "forker"):
            child.wait()
        append_log("children", pid)

    def do_escape(self, _):
        self.do_spawn("detached")
        self.do_hold("")

    def do_forget(self, _):
        capabilities["loadSession"] = False

    def do_advertise(self, names):
        features.update(names.split())
        capabilities["promptCapabilities"] = dict.fromkeys(features & PROMPT_CAPABILITIES, True)
        capabilities["sessionCapabilities"] = {name: {} for name in features & SESSION_CAPABILITIES}

    def do_empty(self, _):
        self.needs_update = False

    def do_end(self, argument):
        reason, _, fields = argument.partition(" ")
        if self.needs_update and self.request_id is not None and reason in ("", "end_turn"):
            self.send_update(
                sessionUpdate="agent_thought_chunk", content={"type": "text", "text": "."}
            )
        self.send_response(
            result={"stopReason": reason or "end_turn", **json.loads(fields or "{}")}
        )

    def do_error(self, argument):
        code, _, message = argument.partition(" ")
        self.send_response(error={"code": int(code), "message": message})

    def do_exit(self, code):
        os._exit(int(code or 0))

    def do_close_stdout(self, _):
        with stdout_lock:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        self.do_sleep(LIFETIME_S)

    def do_next(self, steps):
        push_steps(self.session, "\n".join(step.strip() for step in steps.split(";;")))

    def do_outage(self, argument):
        gate, *options = argument.split()
        if (STATE_DIRECTORY / f"gate-{gate}.open").exists():
            return
        (STATE_DIRECTORY / f"gate-{gate}.reached").touch()
        reset_delay, code = (*options, *("-", "-32003")[len(options) :])
        data = {} if reset_delay == "-" else {"resetsAt": time.time() + float(reset_delay)}
        raise Outage({"code": int(code), "message": "Scripted outage", "data": data})


def get_prompt_text(message):
    return "\n".join(part.get("text", "") for part in message["params"]["prompt"])


def handle_message(message, script):
    method = message["method"]
    script.run(read_hook(method))
    settings = {"configOptions": [EFFORT_OPTION]} if "effort" in features else {}
    if method == "initialize":
        result = {"protocolVersion": 1, "agentCapabilities": capabilities, "authMethods": []}
        meta = {"_meta": {"steering": {"supported": True}}} if "steering" in features else {}
        script.send_response(result=result | meta)
    elif method == "session/new" or (method == "session/fork" and "fork" in features):
        session = os.urandom(8).hex()
        for entry in read_conversation(script.session) if script.session else ():
            append_log(f"session-{session}", entry)
        script.send_response(result={"sessionId": session, **settings})
    elif method == "session/set_config_option" and settings:
        script.send_response(result=settings)
    elif method == "_session/steering" and "steering" in features:
        is_running = scripts[script.session].request_id is not None
        if is_running:
            script.run(get_prompt_text(message))
        script.send_response(result={"outcome": "injected" if is_running else "promptRequired"})
    elif method == "session/load" and capabilities["loadSession"]:
        for role, text in read_conversation(script.session):
            script.send_chunk(text, role)
        script.send_response(result=settings)
    elif method == "session/prompt":
        script.run_prompt(get_prompt_text(message))
        script.do_sleep(0)
        script.do_end("end_turn")
    else:
        script.do_error("-32601 Method not found")


def run_handler(message, script, script_to_cancel=None):
    try:
        handle_message(message, script)
    except Canceled:
        script.do_end("cancelled")
    except Outage as outage:
        script.send_response(error=outage.args[0])
    except (ValueError, LookupError, OSError) as error:
        script.do_error(f"-32603 The script is faulty: {error!r}")
    if script_to_cancel and "cancel" not in ignored_events:
        script_to_cancel.canceled.set()


def dispatch_message(message):
    append_log("received", {"pid": os.getpid(), **message})
    if "method" not in message:
        responses.get(message["id"], queue.SimpleQueue()).put(message)  # unknown if sent with `raw`
        return
    script, script_to_cancel = Script(message), None
    if message["method"] == "session/prompt":
        append_log(f"session-{script.session}", ["user", get_prompt_text(message)])
        scripts[script.session] = script
    elif message["method"] == "session/cancel":
        script_to_cancel = scripts.get(script.session)
    threading.Thread(
        target=run_handler, args=[message, script, script_to_cancel], daemon=True
    ).start()


def handle_sigterm(*_):
    append_log("sigterms", os.getpid())
    if "sigterm" not in ignored_events:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)


def main():
    signal.alarm(LIFETIME_S)
    signal.signal(signal.SIGTERM, handle_sigterm)
    append_log("starts", os.getpid())
    Script({}).run(read_hook("start"))
    # After `ignore stdin`, the pending read still consumes one buffer.
    while (
        "stdin" not in ignored_events and sys.stdin.buffer.peek() and "stdin" not in ignored_events
    ):
        dispatch_message(json.loads(sys.stdin.buffer.readline()))
    if "stdin" not in ignored_events:
        Script({}).run(read_hook("eof"))
    if ignored_events & {"eof", "stdin"}:
        time.sleep(LIFETIME_S)
    os._exit(0)


if __name__ == "__main__":
    main()
