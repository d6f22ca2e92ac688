"""Steps a BatchMachine against models of the journal, the gateway and the fences."""

from collections import deque
from itertools import count

import msgspec
from msgspec.structs import replace

from corral.actors.batch.machine import BatchMachine
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.replies import ErrorReply, OperationReply
from corral.protocol.api.requests import Group, PlannedTask, ReadBatch, Run, SubmitBatch, Wait
from corral.protocol.api.results import Operation
from corral.protocol.messages.admission import CircuitsChanged, WatchCircuits
from corral.protocol.messages.base import GATEWAY, Send, SetTimer, Tick
from corral.protocol.messages.batches import (
    BatchLoaded,
    BatchSaved,
    FenceTasks,
    LoadBatch,
    LoadTask,
    SaveBatch,
    SaveTasks,
    StartTask,
    TaskLoaded,
    TasksFenced,
    TaskSummary,
    WakeBatch,
)
from corral.protocol.messages.calls import (
    ClientRequest,
    ClientResponse,
    DeleteEnvironment,
    ReplyAddress,
)
from corral.protocol.messages.journal import Failed
from corral.protocol.messages.spares import KeepSpares, ReleaseSpares, SparesReleased
from corral.protocol.storage.batches import TaskState, get_attempt_key, get_task_key

OUTAGE = ErrorInfo(ErrorCode.RATE_LIMITED, "Limited.")
STORAGE_FAILED = ErrorInfo(ErrorCode.STORAGE_FAILED, "The disk is full.")


def make_task(task_id, *after, prompt="go", worktree=None, **fields):
    run = Run(key=f"b/{task_id}", prompt=prompt, provider="p", cwd="/repo", worktree=worktree)
    return PlannedTask(task_id, run, after, **fields)


class Driver:
    """The batch's key is `b`."""

    def __init__(self):
        self.machine, self.events, self.timer_at, self.now = None, deque(), None, 1.0
        self.record, self.plans, self.states = None, {}, {}
        self.operations, self.runs, self.origins, self.waiters = {}, {}, {}, {}  # by key
        self.started_keys, self.corrected_keys, self.environments = [], set(), set()
        self.is_disk_full, self.gateway_error, self.reply = False, None, None
        self.spare_counts, self.is_release_delayed = {}, False  # the counts are by source
        self._call_numbers = count(1)

    def submit(self, *tasks, jobs=4, retry=False, call_id=None, calling_agent=None):
        """Return the error, or None if the batch was accepted."""
        name = f"call-{next(self._call_numbers)}"
        self.environments.add(name)
        request = SubmitBatch("b", tasks, "/repo", jobs=jobs, retry=retry)
        reply_to = ReplyAddress(GATEWAY, name, call_id or name)
        self.deliver(ClientRequest(reply_to, request, calling_agent=calling_agent))
        return self.reply.error if isinstance(self.reply, ErrorReply) else None

    def finish(self, key, result="succeeded", **fields):
        self._complete(key, result=result, **fields)
        self.deliver()

    def cancel(self, key="b"):
        self.operations[key] = replace(self.operations[key], fenced=True)
        for running_key in self.list_running_keys():
            self._complete(running_key, result="canceled", fenced=True)
        self.deliver()

    def correct(self, key):
        self.corrected_keys ^= {key}
        self.deliver(WakeBatch())

    def crash(self):
        self.machine, self.timer_at, self.waiters = None, None, {}

    def expire_timer(self):
        self.now, self.timer_at = self.timer_at, None
        self.deliver(Tick())

    def list_running_keys(self):
        return [key for key, operation in self.operations.items() if operation.outcome == "pending"]

    def get_results(self):
        """By id: the result of the current attempt, or the code of the error that prevented it."""
        return {
            task_id: state.error.code if state.error else self._get_attempt(task_id)[1].result
            for task_id, state in self.states.items()
            if state.stage == "ended"
        }

    def deliver(self, *events):
        self.events.extend(events)
        while self.events:
            self.machine = self.machine or BatchMachine("b")
            for effect in self.machine.step(self.events.popleft(), self.now):
                if isinstance(effect, Send):
                    self._handle_message(effect.message)
                elif isinstance(effect, SetTimer):
                    self.timer_at = effect.at
                else:
                    self.machine = None
        if self.machine and self.machine.can_snapshot() and len(self.plans) < 50:
            snapshot = msgspec.json.encode(self.machine)
            self.machine = msgspec.json.decode(snapshot, type=BatchMachine)

    def _handle_message(self, message):
        match message:
            case LoadBatch(_, task_ids):
                round_number = next(n for n in count(1) if f"b#{n + 1}" not in self.operations)
                tasks = [self._summarize_task(id, task_ids) for id in task_ids or self.plans]
                self.events.append(BatchLoaded(self.record, tuple(tasks), round_number))
            case LoadTask(_, task_id, attempt, plan):
                plan = plan or self.plans[task_id]
                results = {
                    id: self._get_attempt(id)[1] or Operation(key=id) for id in plan.task.after
                }
                keys = (get_task_key("b", task_id, number) for number in range(1, attempt))
                self.events.append(TaskLoaded(plan, results, tuple(map(self.operations.get, keys))))
            case SaveBatch() | FenceTasks() if self.is_disk_full:
                self.events.append(Failed(STORAGE_FAILED))
            case SaveBatch(record, states, plan):
                if plan:
                    self.plans, self.states = {entry.task.id: entry for entry in plan}, {}
                self.record = record
                self.states |= states
                self.events.append(BatchSaved())
            case SaveTasks(_, states):
                self.states |= {} if self.is_disk_full else states
            case FenceTasks(_, round_key, task_keys, now):
                unused_keys = tuple(key for key in task_keys if key not in self.operations)
                for key in unused_keys:
                    operation = Operation(key=key, parent=round_key, started_at=now)
                    self.operations[key] = replace(operation, result="canceled", fenced=True)
                self.events.append(TasksFenced(unused_keys))
            case WatchCircuits(_, is_watching):
                self.events += [CircuitsChanged(())] if is_watching else []
            case KeepSpares(source, spare_count):
                self.spare_counts[source] = spare_count
            case ReleaseSpares():
                self.spare_counts = {}
                self.events += [] if self.is_release_delayed else [SparesReleased()]
            case StartTask(reply_to, run):
                self._handle_run(reply_to, run, message.is_comparison)
            case ClientRequest(reply_to, Group(key, cwd)):
                is_repeat = key in self.operations
                group = self.operations.setdefault(key, Operation(key=key, cwd=cwd))
                self._send_reply(reply_to, replace(group, repeated=is_repeat))
            case ClientRequest(reply_to, Wait(key)):
                self._add_waiter(reply_to, key, wait=True)
            case ClientRequest(_, ReadBatch()):
                self.reply = None
            case ClientResponse(_, reply):
                self.reply = reply
            case DeleteEnvironment(name):
                self.environments.discard(name)
            case _:
                raise AssertionError(message)

    def _handle_run(self, reply_to, run, is_comparison):
        key, previous = run.key, self.operations.get(run.key)
        identity = replace(run, parent=None, wait=True)
        if self.gateway_error:
            return self._send_reply(reply_to, self.gateway_error)
        if self.runs.get(key, identity) != identity:
            return self._send_reply(reply_to, ErrorInfo(ErrorCode.KEY_CONFLICT, "It differs."))
        if previous is None or (not is_comparison and self._can_run_again(previous, reply_to.call)):
            operation = Operation(key=key, parent=run.parent, started_at=self.now)
            if self.operations[run.parent].fenced:
                self.operations[key] = replace(operation, result="canceled", fenced=True)
            else:
                self.operations[key] = replace(operation, outcome="pending", phases=("run",))
                self.runs[key], self.origins[key] = identity, reply_to.call
                self.started_keys.append(key)
        return self._add_waiter(reply_to, key, run.wait)

    def _can_run_again(self, previous, call_id):
        is_retryable = previous.error == OUTAGE or not previous.delivered
        is_open = previous.result == "failed" and not previous.fenced
        return is_retryable and is_open and self.origins[previous.key] != call_id

    def _add_waiter(self, reply_to, key, wait):
        operation = self.operations.get(key) or ErrorInfo(ErrorCode.KEY_NOT_FOUND, "No such key.")
        if wait and isinstance(operation, Operation) and operation.outcome == "pending":
            self.waiters.setdefault(key, []).append(reply_to)
        else:
            self._send_reply(reply_to, operation)

    def _complete(self, key, **fields):
        self.now += 1
        fields = {"outcome": "settled", "delivered": True, "ended_at": self.now} | fields
        self.operations[key] = replace(self.operations[key], **fields)
        for reply_to in self.waiters.pop(key, ()):
            self._send_reply(reply_to, self.operations[key])

    def _send_reply(self, reply_to, value):
        reply_type = OperationReply if isinstance(value, Operation) else ErrorReply
        self.events.append(reply_to.make_reply(reply_type, value).message)

    def _get_attempt(self, task_id):
        """Return the number of the current attempt, and its operation if its key is used."""
        key, attempt = f"b/{task_id}", self.states.get(task_id, TaskState()).attempt
        while get_attempt_key(key, attempt + 1) in self.operations:
            attempt += 1
        return attempt, self.operations.get(get_attempt_key(key, attempt))

    def _summarize_task(self, task_id, is_submission):
        attempt, operation = self._get_attempt(task_id)
        state = replace(self.states.get(task_id, TaskState()), attempt=attempt)
        has_succeeded = operation is not None and (
            operation.result == "succeeded" or operation.key in self.corrected_keys
        )
        if is_submission:
            return TaskSummary(task_id, state, has_succeeded, operation=operation)
        return TaskSummary(task_id, state, has_succeeded, self.plans[task_id].task.after)
