"""Steps a Session with events written by hand, in place of its fence, keepers and ACP agent."""

import json

from msgspec.structs import replace

from corral.actors.providers.adapter import Profile
from corral.actors.session.machine import Session
from corral.actors.session.messages import AnswerLoaded, Checkpoint, ProfileLoaded, Restored
from corral.protocol.api.requests import Limits
from corral.protocol.messages import keepers
from corral.protocol.messages.base import Send, SetTimer, StopActor, Tick
from corral.protocol.messages.instructions import ExecuteTask, StopTask, Turn
from corral.protocol.storage.records import AgentRecord, GracePeriods

AGENT = AgentRecord("a", "provider", "acp", "workspace", "/work", "ask", 0)
KEEPER = keepers.Keeper(100, 0, "boot", "cgroup", "/cgroup")


def make_turn(number=1, **fields):
    task = replace(Turn(AGENT, "hi", True, "ask", Limits(), "caller", "boot"), **fields)
    return ExecuteTask(f"key{number}", number, task, GracePeriods())


def make_stop(kind, number):
    return ExecuteTask(f"key{number}", number, StopTask(kind), GracePeriods())


class Effects:
    """The result of one step, with the messages inside its Checkpoint unpacked."""

    def __init__(self, effects):
        self.messages = [effect.message for effect in effects if isinstance(effect, Send)]
        self.checkpoint = next(iter(self.get_all(Checkpoint)), None)
        self.messages += [send.message for send in self.checkpoint.then] if self.checkpoint else []
        self.due_at = next((effect.at for effect in effects if isinstance(effect, SetTimer)), None)
        self.is_stopped = StopActor() in effects

    def get_all(self, message_type):
        return [message for message in self.messages if isinstance(message, message_type)]

    def get_one(self, message_type):
        (message,) = self.get_all(message_type)
        return message

    def get_frames(self):
        return [json.loads(write.data) for write in self.get_all(keepers.Write)]


class Harness:
    def __init__(self):
        self.session, self.now = Session(AGENT.id, "boot"), 1000.0
        self.encoded_state, self.seq, self.due_at = None, 0, None
        self.process, self.offset, self.write_count, self.request_id = None, 0, 0, None

    @property
    def stage(self):
        return self.session.state.active_turn.stage

    @property
    def status(self):
        return self.session.state.log.status

    def step(self, event):
        effects = Effects(self.session.step(event, self.now))
        self.due_at = effects.due_at
        if effects.checkpoint:
            self.encoded_state = effects.checkpoint.state.data
            self.seq += len(effects.checkpoint.events)
        for write in effects.get_all(keepers.Write):
            self.write_count = write.number
            if b'"method"' in write.data:
                self.request_id = json.loads(write.data).get("id", self.request_id)
        return effects

    def advance_time(self, duration_s):
        """Deliver each Tick on time. Return the effects of the last one."""
        end, effects = self.now + duration_s, Effects([])
        while self.due_at is not None and self.due_at <= end:
            self.now = max(self.now, self.due_at)
            effects = self.step(Tick())
        self.now = end
        return effects

    def restart(self, boot="boot", answer=""):
        """Replace the session by one that is restored from the latest checkpoint."""
        self.session = Session(AGENT.id, boot)
        effects = self.step(Restored(self.encoded_state, self.seq))
        return effects if self.session.restored else self.step(AnswerLoaded(answer))

    def request_keeper(self, instruction):
        self.step(instruction)
        self.step(Restored(None, 0))
        self.process = self.step(ProfileLoaded(Profile())).get_one(keepers.Spawn).process

    def launch(self, instruction, keeper=KEEPER):
        self.request_keeper(instruction)
        self.step(keepers.Spawned(self.process, keeper))
        self.send_status()

    def finish_handshake(self):
        self.respond({"protocolVersion": 1, "agentCapabilities": {"loadSession": True}})
        return self.respond({"sessionId": "conversation"})

    def prompt(self, instruction, keeper=KEEPER):
        self.launch(instruction, keeper)
        return self.finish_handshake()

    def send_frame(self, **frame):
        data = json.dumps({"jsonrpc": "2.0", **frame}).encode() + b"\n"
        self.offset += len(data)
        return self.step(keepers.Output(self.process, data, self.offset, self.write_count))

    def respond(self, result):
        return self.send_frame(id=self.request_id, result=result)

    def send_update(self, kind, **fields):
        params = {"sessionId": "conversation", "update": {"sessionUpdate": kind, **fields}}
        return self.send_frame(method="session/update", params=params)

    def send_text(self, text):
        return self.send_update("agent_message_chunk", content={"type": "text", "text": text})

    def end_turn(self):
        self.send_text("answer")
        return self.respond({"stopReason": "end_turn"})

    def send_status(self, **fields):
        return self.step(keepers.TreeStatus(self.process, 101, self.write_count, **fields))

    def send_exit(self, proof="empty", **fields):
        return self.step(keepers.TreeExited(self.process, proof, **fields))
