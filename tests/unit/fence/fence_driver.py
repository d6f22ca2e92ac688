"""Steps one Fence. Each test supplies the replies of the journal, admission and workers."""

import itertools

from corral.actors.fence.machine import Fence
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.requests import SendPrompt
from corral.protocol.messages.admission import QueueEntered
from corral.protocol.messages.base import Send, SetTimer, StopActor
from corral.protocol.messages.calls import (
    ClientRequest,
    DeleteEnvironment,
    ReplyAddress,
    StoreEnvironment,
)
from corral.protocol.messages.instructions import Finished
from corral.protocol.messages.journal import Failed, Loaded, Save, Saved
from corral.protocol.messages.workspaces import Head, ReadHead
from corral.protocol.storage.digests import compute_text_digest
from corral.protocol.storage.records import AgentRecord, Completion, OperationRecord

KEY = "key"
START_TIME = 1000.0
AGENT = AgentRecord("agent", "scripted", "acp", "workspace", "/repo", "ask", 0)
PROMPT = SendPrompt(KEY, AGENT.id, "fix it")
ANSWER = Completion("succeeded", text="fixed", delivered=True)
DISK_FULL = Failed(ErrorInfo(ErrorCode.STORAGE_FAILED, "The disk is full."))


class FenceDriver:
    def __init__(self, key=KEY):
        self.key, self.now = key, START_TIME
        self.stored_record = OperationRecord(key)
        self.last_save = self.timer_at = None
        self._call_numbers, self._load_numbers = itertools.count(1), itertools.count(1)
        self.restart_fence()

    def restart_fence(self):
        self.fence = Fence(self.key, "boot")

    def send_event(self, event):
        """Return the messages sent, except those for environment files and git's HEAD."""
        messages = []
        for effect in self.fence.step(event, self.now):
            match effect:
                case SetTimer(due_at):
                    self.timer_at = due_at
                case StopActor():
                    self.restart_fence()
                case Send(_, ReadHead()):
                    messages += self.send_event(Head())
                case Send(_, message) if not isinstance(
                    message, StoreEnvironment | DeleteEnvironment
                ):
                    self.last_save = message if isinstance(message, Save) else self.last_save
                    messages.append(message)
        return messages

    def send_request(self, request, **fields):
        call_id = f"call-{next(self._call_numbers)}"
        if hasattr(request, "prompt"):
            fields["text_digest"] = compute_text_digest(request)
        reply_to = ReplyAddress("gateway", call_id, call_id)
        return self.send_event(ClientRequest(reply_to, request, **fields))

    def complete_load(self, **fields):
        return self.send_event(Loaded(self.stored_record, next(self._load_numbers), **fields))

    def complete_save(self, **fields):
        self.stored_record = self.last_save.record
        return self.send_event(Saved(**fields))

    def submit_prompt(self, request=PROMPT, is_admitted=True, **fields):
        """Step a SendPrompt up to the Save of its intent, and return that."""
        self.send_request(request, **fields)
        self.complete_load(agent=AGENT)
        [save] = self.send_event(QueueEntered(is_admitted, behind_another=not is_admitted))
        return save

    def start_turn(self, request=PROMPT, **fields):
        """Step a SendPrompt until its instruction is sent, and return that."""
        self.submit_prompt(request, **fields)
        return self.complete_save()[0]

    def finish_step(self, completion=ANSWER, **fields):
        """Report the end of the current step, commit it, and return the messages that follow."""
        phase = self.stored_record.current_phase
        fields["turn_index"] = phase.follow_up.turn_index
        self.send_event(Finished(phase.number, phase.steps[0], completion, **fields))
        return self.complete_save()


def list_types(messages):
    return [type(message) for message in messages]


def list_replies(messages):
    return [message.reply for message in messages if hasattr(message, "reply")]


def list_statuses(messages):
    """Return the outcome and result of each Operation that was sent to a client."""
    return [(reply.operation.outcome, reply.operation.result) for reply in list_replies(messages)]
