"""The processes of a session: a scripted ACP agent, and the command of `--verify`.

A task's prompt is "BEHAVIOR TAG", and its check is "STATUSES TAG", with one exit status per run.
"""

import json
import re

from tests.simulation.keepers import ProcessTree
from tests.simulation.vendor import ModelTurn

_TAG = re.compile(r"\bk\d+\b|\bkey\b")


class AgentTree(ProcessTree):
    def __init__(self, simulation, name):
        super().__init__(simulation, name)
        self.turns = []
        self.provider = self.conversation = None

    def launch(self, start):
        self.provider = start.provider
        self.simulation.invariants.check_launch(self)

    def write_frame(self, **frame):
        self.write_output(json.dumps(frame).encode() + b"\n")

    def write_update(self, kind, **fields):
        self.write_frame(
            method="session/update", params={"update": {"sessionUpdate": kind} | fields}
        )

    def handle_input(self, data):
        frame, call_later = json.loads(data), self.simulation.timeline.call_later
        method, conversations = frame.get("method"), self.simulation.conversations
        if method == "initialize":
            result = {"protocolVersion": 1, "agentCapabilities": {"loadSession": True}}
            call_later(
                self.rng.choice([0.01, 0.01, 1]),
                lambda: self.write_frame(id=frame["id"], result=result),
            )
        elif method in ("session/new", "session/load"):
            session_id = frame["params"].get("sessionId", f"s{len(conversations)}")
            self.conversation = conversations.setdefault(session_id, [])
            self.write_frame(id=frame["id"], result={"sessionId": session_id})
        elif method == "session/prompt":
            self.begin_turn(frame["id"], frame["params"]["prompt"][0]["text"])
        elif method == "session/cancel" and self.turn:
            self.turn.was_asked_to_stop = True
            self.simulation.invariants.check_stop_request(self.turn)
            if not self.ignores_stop:
                call_later(self.rng.expovariate(50), self.end_turn, self.turn, "cancelled")

    def begin_turn(self, request_id, text):
        simulation, call_later = self.simulation, self.simulation.timeline.call_later
        tag = self._find_tag(text)
        turn = ModelTurn(self, self.conversation, request_id, tag, text, simulation.timeline.time)
        simulation.invariants.check_prompt(turn)
        self.turns.append(turn)
        self.turn, behavior = turn, simulation.clients.get_behavior(tag)
        if outage := self._call_model():
            return call_later(self.rng.expovariate(10), self.fail_turn, turn, outage)
        self.ignores_stop |= behavior in ("ignore-stop", "unkillable")
        self.survives_sigkill |= behavior == "unkillable"
        self.has_child |= behavior in ("detach", "crash")
        if behavior == "ask":
            options = [{"kind": "allow_once", "optionId": "y"}]
            self.write_frame(id=0, method="session/request_permission", params={"options": options})
        self.conversation.append(turn)
        turn.token_count = self.rng.randint(1, 1000)
        self.write_update("agent_message_chunk", content={"text": "answer "})
        self.write_update("token_usage", usage={"outputTokens": turn.token_count})
        self._edit_files()
        if behavior == "crash":
            call_later(self.rng.expovariate(5), self.exit, 3)
        else:
            seconds = self.rng.expovariate({"quick": 500, "ask": 20}.get(behavior, 0.4))
            call_later(seconds, self.end_turn, turn, "end_turn")

    def _find_tag(self, text):
        """A prompt that names no task refers to the latest one in the conversation."""
        match = _TAG.search(text)
        return match[0] if match else self.conversation[-1].tag if self.conversation else None

    def _edit_files(self):
        if worktree := self.simulation.get_worktree(self.cwd):
            worktree.has_work = True

    def _call_model(self):
        credential = self.simulation.clients.get_credential(self.launch_request)
        return self.simulation.vendor.call_model(self.provider, credential)

    def end_turn(self, turn, stop_reason):
        if turn is not self.turn:
            return
        if stop_reason == "end_turn":
            if outage := self._call_model():
                return self.fail_turn(turn, outage)
            self.write_update("agent_message_chunk", content={"text": turn.tag})
        self.turn, turn.stop_reason = None, stop_reason
        self.write_frame(id=turn.request_id, result={"stopReason": stop_reason})

    def fail_turn(self, turn, outage):
        if turn is self.turn:
            self.turn, turn.stop_reason = None, "outage"
            error = {"code": outage.http_status, "data": {"resetsAt": outage.reset_at}}
            self.write_frame(id=turn.request_id, error=error)
            self.simulation.race_with_follow_up(turn)

    def close_input(self):
        if not self.ignores_stop and not self.turn:
            self.simulation.timeline.call_later(self.rng.expovariate(100), self.exit, 0)


class CheckTree(ProcessTree):
    def launch(self, start):
        statuses, tag = self._parse_command(start)
        turns = self.simulation.invariants.follow_ups.turns_by_tag[tag]
        self.simulation.invariants.check_verify(self, tag)
        run_count = sum(turn.check is not None for turn in turns)
        turns[-1].check = self
        self.ignores_stop = self.rng.random() < 0.2
        seconds = self.rng.expovariate(self.rng.choice([3, 200]))
        status = int(statuses[min(run_count, len(statuses) - 1)])
        self.simulation.timeline.call_later(seconds, self._end_check, turns[-1], status)

    def _parse_command(self, start):
        return start.arguments[2].split()

    @property
    def output(self):
        return f"<{self.name}>"

    def _end_check(self, turn, status):
        if self.running:
            self.write_output(self.output.encode())
            self.exit(status)
            if status:
                self.simulation.race_with_follow_up(turn)

    def close_input(self):
        """The command reads no input."""
