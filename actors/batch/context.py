"""The state of a batch, and its exchanges with the journal, the gateway and fences."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from corral.actors.batch.schedule import Schedule
from corral.actors.runtime.coroutine_machine import CoroutineMachine, Handler
from corral.protocol.api.errors import CorralError
from corral.protocol.api.replies import ErrorReply, OperationReply
from corral.protocol.api.requests import Group, PlannedTask
from corral.protocol.api.results import Operation
from corral.protocol.messages.admission import Circuit
from corral.protocol.messages.base import (
    JOURNAL,
    Message,
    Send,
    get_batch_address,
    get_fence_address,
)
from corral.protocol.messages.batches import SaveTasks, StartTask
from corral.protocol.messages.calls import ClientRequest, ClientResponse, ReplyAddress
from corral.protocol.messages.journal import Failed
from corral.protocol.messages.spares import KeepSpares
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.batches import BatchRecord, Submission

STORAGE_RETRY_S = 1.0
# The ReplyAddress of a task's Run or Wait is named by the task's id, which cannot contain this.
QUERY_PREFIX = "#"


class SpareNeed(Struct, frozen=True):
    """The part of a task's plan that decides which spare it needs, and when."""

    source: str
    base: str | None
    environment_index: int | None
    provider: Unredacted[str]
    model: Unredacted[str | None]


class PrefetchState(Struct, omit_defaults=True):
    stage: Literal["idle", "active", "releasing", "released"] = "idle"
    open_circuits: tuple[Circuit, ...] | None = None  # None until admission has reported them
    # By id, for each of the next tasks. None if it cannot use a spare.
    needs: dict[str, SpareNeed | None] = field(default_factory=dict)
    requests: dict[str, KeepSpares] = field(default_factory=dict)  # the latest one, by source
    is_serial: bool = False  # as in CircuitsChanged


class BatchContext(CoroutineMachine):
    key: Unredacted[str]
    record: BatchRecord | None = None  # None until it is loaded or submitted
    schedule: Schedule = field(default_factory=Schedule)
    # The running tasks that were found in the journal after a restart of the daemon.
    recovered_ids: Unredacted[list[str]] = field(default_factory=list)
    retry_at: float | None = None  # set after a storage failure. No task starts until then
    # The running tasks whose `base_from` is in use. They keep their slots until `resume_at`.
    delayed_ids: Unredacted[list[str]] = field(default_factory=list)
    resume_at: float | None = None
    delay_counts: dict[str, int] = field(default_factory=dict)  # by id, of tasks with `base_from`
    prefetch: PrefetchState = field(default_factory=PrefetchState)
    stop_deadline: float | None = None  # that of a StopBatch, until it has passed

    def make_reply_address(self, name: str, call_id: str) -> ReplyAddress:
        return ReplyAddress(get_batch_address(self.key), name, call_id)

    def query_journal(self, query: Message) -> Handler[Any]:
        reply = yield Send(JOURNAL, query)
        if isinstance(reply, Failed):
            raise CorralError(reply.problem.code, reply.problem.message)
        return reply

    def save_states(self) -> None:
        """No task waits for this commit: after a crash, a repeat of its Run gives its result."""
        if states := self.schedule.take_unsaved_states():
            self.send(JOURNAL, SaveTasks(self.key, states))

    def query_all(self, to: str, queries: Sequence[Message]) -> Handler[list[ClientResponse]]:
        """Send the queries at once, and return their responses in the order of arrival."""
        self.effects += [Send(to, query) for query in queries]
        responses = []
        for _ in queries:
            responses.append((yield None))
        return responses

    def request_group(self, call: ClientRequest, group: Group) -> Handler[Operation]:
        """Create or repeat `group`, with the settings of `call`."""
        reply_to = self.make_reply_address(QUERY_PREFIX, call.reply_to.call)
        query = replace(call, reply_to=reply_to, request=group)
        return get_operation((yield Send(get_fence_address(group.key), query)))

    def build_start(
        self, task: PlannedTask, submission: Submission, reply_name: str, call_id: str
    ) -> StartTask:
        reply_to = self.make_reply_address(reply_name, call_id)
        return StartTask(reply_to, task.run, submission, task.environment_index, task.host)


def get_operation(response: ClientResponse) -> Operation:
    reply = response.reply
    if isinstance(reply, ErrorReply):
        raise CorralError(reply.error.code, reply.error.message)
    assert isinstance(reply, OperationReply)
    return reply.operation
