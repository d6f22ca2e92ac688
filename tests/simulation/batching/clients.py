"""Clients that submit, rerun, watch, correct and cancel batches, and that stop the daemon."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from corral.protocol.api.replies import BatchReply, ErrorReply, ShutdownReply
from corral.protocol.api.requests import (
    Cancel,
    Inspect,
    Limits,
    PlannedTask,
    ReadBatch,
    Renew,
    Run,
    SendPrompt,
    Shutdown,
    SubmitBatch,
    Wait,
)
from tests.simulation.clients import Call, SimulatedClients

BATCH_KEYS = ("b1", "b2")
TASK_BEHAVIORS = ("quick",) * 10 + ("slow",) * 4 + ("detach", "ignore-stop", "unkillable", "crash")


@dataclass
class TaskCall(Call):
    """A call that the gateway makes for a batch's machine. No client resends it."""

    requester: object = None


@dataclass
class Batch:
    """What the clients know of one batch."""

    request: SubmitBatch  # the latest plan. Tasks are only ever added to it
    is_edited: bool = False  # in any submission
    revision: int = 0
    reports: dict = field(default_factory=dict)  # by task id: the latest from any page


class BatchClients(SimulatedClients):
    def __init__(self, simulation):
        super().__init__(simulation)
        self.uses_worktrees = self.uses_one_agent = self.uses_controls = False
        self.max_running = self.rng.choice([1, 2, 8, 8, 8])
        self.batches = {}  # by key
        self.task_by_tag = {}  # the batch's key and the task's id, for attempts and corrections
        self._tag_by_attempt_key = {}

    @property
    def pending_calls(self):
        return [call for call in super().pending_calls if not isinstance(call, TaskCall)]

    def send_random_request(self):
        key = self.rng.choices(BATCH_KEYS, (5, 1))[0]
        if key not in self.batches:
            self.batches[key] = Batch(self._build_submission(key))
            return self.send_request(self.batches[key].request)
        choices = {
            self._build_rerun: 5,
            self._build_batch_cancel: 1,
            self._build_task_cancel: 1,
            self._build_query: 4,
            lambda _: Shutdown(): 0.5,
        }
        [build_request] = self.rng.choices(list(choices), list(choices.values()))
        self.send_request(build_request(self.batches[key]))

    def send_competing_request(self, key, turn):
        self.send_random_request()

    def send_run(self):
        self.send_random_request()

    def send_request(self, request):
        if isinstance(request, SubmitBatch):
            self.simulation.invariants.record_submission(request)
            for index in range(self.rng.randrange(8) if request.limits.lease else 0):
                self.simulation.timeline.call_later(
                    index / 3, self.send_request, Renew(request.key)
                )
        super().send_request(request)

    def send_correction(self, attempt_key, agent_id):
        if self.simulation.faults:
            tag = f"k{len(self.calls)}"
            self.task_by_tag[tag] = self.task_by_tag[self._tag_by_attempt_key[attempt_key]]
            prompt = f"{self.rng.choice(TASK_BEHAVIORS)} {tag}"
            self.send_request(SendPrompt(tag, agent_id, prompt, busy="queue"))

    def add_task_call(self, start):
        """The attempts of a task have one prompt, so give each its own tag and behavior."""
        run, call_name = start.run, f"c{len(self.calls)}"
        tag = self._tag_by_attempt_key.setdefault(run.key, f"k{len(self.calls)}")
        if tag not in self.prompt_requests:
            self.task_by_tag[tag] = tuple(run.prompt.split())
            prompt = f"{self.rng.choice(TASK_BEHAVIORS)} {tag}"
            self.prompt_requests[tag] = replace(run, prompt=prompt)
        request = replace(run, prompt=self.prompt_requests[tag].prompt)
        self.work.append(request)
        self.calls[call_name] = TaskCall(
            start.reply_to.call, request, self.simulation.timeline.time, requester=start.reply_to
        )
        return self.calls[call_name]

    def handle_task_reply(self, call, reply):
        call.answered_at = self.simulation.timeline.time
        call.operation = operation = getattr(reply, "operation", None)
        if operation:
            self.simulation.invariants.check_reply(call, operation)
            if operation.agent_id and operation.result != "succeeded" and self.rng.random() < 0.3:
                delay_s = self.rng.expovariate(self.rng.choice([1, 100]))
                self.simulation.timeline.call_later(
                    delay_s, self.send_correction, operation.key, operation.agent_id
                )

    def handle_reply(self, reply):
        super().handle_reply(reply)
        call = self.calls.get(reply.id)
        if isinstance(reply, ErrorReply) and call:
            self.simulation.invariants.check_rejection(call, reply.error)
        elif isinstance(reply, ShutdownReply):
            self.simulation.invariants.record_shutdown(call, reply)
        elif isinstance(reply, BatchReply):
            call.operation = reply.batch.operation
            self.simulation.invariants.check_page(call, reply.batch)
            batch = self.batches[call.request.key]
            if getattr(call.request, "after", None) == batch.revision:
                batch.reports |= {report.id: report for report in reply.batch.tasks}
                batch.revision = reply.batch.revision

    def _submit_call(self, core, call):
        core.dispatcher.io_actors["gateway"].route_call(call)

    def _build_submission(self, key):
        rng, tasks = self.rng, ()
        for _ in range(rng.randint(1, 6)):
            tasks += (self._build_task(key, tasks),)
        limits = rng.choice(
            [Limits()] * 7 + [Limits(timeout=0.05), Limits(timeout=2), Limits(lease=1)]
        )
        # The plan need not be in topological order.
        tasks = tuple(rng.sample(tasks, len(tasks)))
        return SubmitBatch(key, tasks, "/", limits=limits, jobs=rng.randint(1, 3))

    def _build_task(self, key, earlier_tasks):
        rng, task_id = self.rng, f"t{len(earlier_tasks)}"
        after = tuple(task.id for task in earlier_tasks if rng.random() < 0.35)
        options = {"provider": "sim", "cwd": "/", "permissions": "allow"}
        if rng.random() < 0.5:
            options |= {"verify": "check", "attempts": rng.choice([None, None, 2])}
        limits = Limits(outage_timeout=rng.choice([0.0, 60.0]))
        run = Run(f"{key}/{task_id}", f"{key} {task_id}", limits=limits, **options)
        return PlannedTask(task_id, run, after)

    def _build_rerun(self, batch):
        request = batch.request
        # A pending submission could otherwise be stored last, and remove the new task.
        is_submitting = any(isinstance(call.request, SubmitBatch) for call in self.pending_calls)
        if self.rng.random() < 0.2 and not is_submitting:
            tasks = (*request.tasks, self._build_task(request.key, request.tasks))
            batch.request = replace(request, tasks=tasks)
        request = replace(batch.request, retry=self.rng.random() < 0.5)
        if self.rng.random() < 0.1:  # the next rerun reverts this edit
            batch.is_edited, (task, *others) = True, request.tasks
            task = replace(task, run=replace(task.run, allow=("edited",)))
            return replace(request, tasks=(task, *others))
        return request

    def _build_batch_cancel(self, batch):
        return Cancel(batch.request.key, self.rng.random() < 0.3, wait=self.rng.random() < 0.7)

    def _build_task_cancel(self, batch):
        return Cancel(self.rng.choice(batch.request.tasks).run.key)

    def _build_query(self, batch):
        key = batch.request.key
        read = ReadBatch(key, batch.revision, follow=self.rng.random() < 0.5)
        return self.rng.choice([Inspect(key), Wait(key), read])
