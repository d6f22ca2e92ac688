"""Clients that send random requests, and the gateway that receives them."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from corral.actors.gateway.validation import locate_workspace
from corral.actors.runtime.interfaces import IOActor
from corral.protocol.api.replies import OperationReply
from corral.protocol.api.requests import (
    Cancel,
    Control,
    ControlWorkspace,
    Create,
    Limits,
    Merge,
    RemoveWorkspace,
    Renew,
    Run,
    SendPrompt,
    Work,
    Worktree,
)
from corral.protocol.messages import base
from corral.protocol.messages.admission import Configure
from corral.protocol.messages.calls import (
    ClientRequest,
    ClientResponse,
    DeleteEnvironment,
    ReplyAddress,
    StoreEnvironment,
)
from corral.protocol.storage.digests import compute_text_digest
from tests.simulation.vendor import OUTAGE_CODES
from tests.simulation.worktrees import WORKTREES_DIRECTORY

AGENT_BEHAVIORS = (
    ("quick",) * 5 + ("slow",) * 4 + ("ask", "detach", "ignore-stop", "unkillable", "crash")
)


@dataclass
class Call:
    id: str
    request: object
    sent_at: float
    sent_via: list = field(default_factory=list)
    answered_at: float | None = None
    operation: object = None


class SimulatedGateway(IOActor):
    def __init__(self, process):
        self.process, self.clients = process, process.cluster.simulation.clients
        process.send(base.ADMISSION, Configure(self.clients.max_running))
        process.clock.call_later(0.05, self.clients.resend_calls, process)

    def handle(self, message):
        if isinstance(message, ClientResponse):
            self.process.cluster.maybe_crash()
            self.clients.handle_reply(message.reply)
        else:
            self.clients.track_environments(message)


class SimulatedClients:
    def __init__(self, simulation):
        self.simulation, self.rng = simulation, simulation.rng
        self.max_running = self.rng.choice([1, 2, 8])
        self.calls, self.call_by_reply_name = {}, {}
        self.work = []  # the requests so far that may start a process
        self.agents, self.workspaces = [], []
        self.uses_worktrees = self.rng.random() < 0.4
        self.uses_one_agent = self.rng.random() < 0.25  # so that its turns contend
        # An interrupt or a stop would excuse any other turn's abort.
        self.uses_controls = not self.uses_one_agent or self.rng.random() < 0.5
        self.uses_checks = self.rng.random() < 0.4
        self.credential_count = self.rng.choice([1, 1, 2])
        self.prompt_requests = {}  # by tag: the first request with that task

    @property
    def pending_calls(self):
        return [call for call in self.calls.values() if call.answered_at is None]

    @property
    def cluster(self):
        """The cluster that receives the requests."""
        return self.simulation.cluster

    def send_random_request(self):
        rng, key = self.rng, f"k{len(self.calls)}"
        choices = {self._build_run: 3, self._build_create: 2, self._build_cancel: 3}
        choices |= {self._build_repeat: 2} if self.work else {}
        choices |= {self._build_send: 6, self._build_control: 3} if self.agents else {}
        choices |= (
            {self._build_workspace_control: 4} if self.workspaces and self.uses_worktrees else {}
        )
        if self.uses_one_agent:
            contended_choices = {
                self._build_send: 12,
                self._build_cancel: 8,
                self._build_control: 0.5 * self.uses_controls,
            }
            choices = contended_choices if self.agents else {self._build_create: 1}
        [build_request] = rng.choices(list(choices), list(choices.values()))
        self.send_request(build_request(key))

    def send_competing_request(self, key, turn):
        cancel = Cancel(key, force=self.rng.random() < 0.3, wait=self.rng.random() < 0.7)
        new_key, agent_id = f"k{len(self.calls)}", turn.tree.agent_id
        requests = [
            cancel,
            Control(new_key, self.rng.choice(["interrupt", "stop"]), agent_id),
            SendPrompt(new_key, agent_id, self._build_prompt(new_key), **self._choose_options()),
        ]
        self.send_request(self.rng.choice(requests))

    def send_run(self):
        self.send_request(self._build_run(f"k{len(self.calls)}"))

    def get_behavior(self, tag):
        return self.prompt_requests[tag].prompt.split()[0]

    def get_credential(self, request):
        return f"credential-{sum(request.key.encode()) % self.credential_count}"

    def send_request(self, request):
        if isinstance(request, Run | SendPrompt):
            self.prompt_requests.setdefault(request.prompt.split()[1], request)
        call = Call(f"c{len(self.calls)}", request, self.simulation.timeline.time)
        self.calls[call.id] = call
        if isinstance(
            request, Run | Create | SendPrompt | ControlWorkspace | Merge | RemoveWorkspace
        ):
            self.work.append(request)
            if request.limits.lease:
                for renewal_index in range(1, self.rng.randrange(4)):
                    self.simulation.timeline.call_later(
                        renewal_index / 3, self.send_request, Renew(request.key)
                    )
        if core := self.cluster.processes.get("core"):
            core.run(self._submit_call, core, call)

    def resend_calls(self, core):
        for call in self.pending_calls:
            if not any(process is core for process in call.sent_via):
                core.run(self._submit_call, core, call)

    def handle_reply(self, reply):
        call = self.calls.get(reply.id)
        if call is None:
            return
        operation = reply.operation if isinstance(reply, OperationReply) else None
        call.answered_at, call.operation = self.simulation.timeline.time, operation
        if operation:
            self.simulation.invariants.check_reply(call, operation)
            is_outage = operation.error and operation.error.code in OUTAGE_CODES
            if is_outage and isinstance(call.request, Run | SendPrompt) and self.simulation.faults:
                self.simulation.timeline.call_later(
                    self.rng.expovariate(0.3), self._repeat_after_outage, call.request
                )
            if operation.agent_id and operation.agent_id not in self.agents:
                self.agents.append(operation.agent_id)
            if operation.workspace_id and operation.workspace_id not in self.workspaces:
                self.workspaces.append(operation.workspace_id)

    def track_environments(self, message):
        match message:
            case StoreEnvironment(_, names):
                self.simulation.deleted_environments -= set(names)
            case DeleteEnvironment(name):
                self.simulation.deleted_environments.add(name)

    def _repeat_after_outage(self, request):
        if self.simulation.faults:
            self.send_request(request)

    def _submit_call(self, core, call):
        self.send_to_fence(core, call)

    def open_call(self, core, call):
        reply_to = ReplyAddress(base.GATEWAY, f"{len(self.call_by_reply_name):016x}", call.id)
        self.call_by_reply_name[reply_to.name] = call
        call.sent_via.append(core)
        return reply_to

    def send_to_fence(self, core, call, **settings):
        request, reply_to = call.request, self.open_call(core, call)
        if isinstance(request, Work) and not isinstance(request, Control):
            timeout = request.limits.timeout
            workspace_id, cwd = locate_workspace(request, reply_to, WORKTREES_DIRECTORY)
            settings |= {
                "workspace_id": workspace_id,
                "cwd": cwd,
                "deadline": None if timeout is None else call.sent_at + timeout,
                "provider_kind": "acp",
                "fallback_kinds": ("acp",) * len(getattr(request, "fallback", ())),
                "credential_digest": self.get_credential(request),
                "text_digest": compute_text_digest(request),
            }
        core.send(
            base.get_fence_address(request.key),
            ClientRequest(reply_to, request, self.simulation.grace_periods, **settings),
        )

    def _choose_options(self):
        rng = self.rng
        limits = Limits(
            timeout=rng.choice([None] * 5 + [0.01, 1.5]),
            lease=rng.choice([None] * 9 + [1]),
            idle_timeout=rng.choice([None] * 9 + [1]),
            outage_timeout=rng.choice([0.0, 3.0, 60.0, 60.0]),
            waits_for_login=rng.random() < 0.5,
        )
        parent = rng.choice(self.work).key if self.work and rng.random() < 0.3 else None
        return {"limits": limits, "parent": parent, "wait": rng.random() < 0.6}

    def _build_prompt(self, key):
        return f"{self.rng.choice(AGENT_BEHAVIORS)} {key}"

    def _choose_checks(self, key):
        if not self.uses_checks or self.rng.random() < 0.3:
            return {}
        statuses = self.rng.choice(["0", "10", "10", "110", "1"])
        return {"verify": f"{statuses} {key}", "attempts": self.rng.choice([None, 2, 3])}

    def _choose_location(self):
        locations = [{}]
        if self.uses_worktrees:
            locations += [{"worktree": Worktree()}] * 3
            locations += [{"workspace": name} for name in self.workspaces[-2:]]
        return {"provider": "sim", "cwd": "/", "permissions": "allow", **self.rng.choice(locations)}

    def _build_run(self, key):
        keep = self.rng.random() < 0.3
        archive = self.uses_worktrees and not keep and self.rng.random() < 0.3
        options = self._choose_location() | self._choose_options() | self._choose_checks(key)
        options["fallback"] = self.rng.choice([(), (), (), ("second",), ("second", "third")])
        return Run(key, self._build_prompt(key), keep=keep, archive=archive, **options)

    def _build_create(self, key):
        creation_key = self.rng.choice([None, "shared"])
        return Create(
            key, creation_key=creation_key, **self._choose_location(), **self._choose_options()
        )

    def _build_workspace_control(self, key):
        action = self.rng.choice(["archive", "archive", "restore"])
        return ControlWorkspace(
            key, action, self.rng.choice(self.workspaces), **self._choose_options()
        )

    def _build_send(self, key):
        previous_sends = [request for request in self.work if isinstance(request, SendPrompt)]
        if previous_sends and self.rng.random() < 0.2:  # the same message, under another key
            original = self.rng.choice(previous_sends)
            message_id = original.message_id or original.key
            options = self._choose_options()
            return replace(original, key=key, message_id=message_id, busy="queue", **options)
        busy = self.rng.choice(["queue"] * 5 + ["interrupt", "fail", "steer"] * self.uses_controls)
        prompt, options = self._build_prompt(key), self._choose_options() | self._choose_checks(key)
        creates = [request for request in self.work if isinstance(request, Create)]
        if creates and self.rng.random() < 0.15:  # a second phase
            key = self.rng.choice(creates).key
        return SendPrompt(key, self.rng.choice(self.agents), prompt, busy=busy, **options)

    def _build_repeat(self, _):
        return self.rng.choice(self.work)

    def _build_cancel(self, _):
        next_key = f"k{len(self.calls) + 1}"
        recent_requests = self.work[-4:] + self.work[-1:] * 3
        key = self.rng.choice([*(request.key for request in recent_requests), next_key])
        return Cancel(key, force=self.rng.random() < 0.3, wait=self.rng.random() < 0.7)

    def _build_control(self, key):
        action = self.rng.choice(["interrupt", "interrupt", "stop", "stop", "archive"])
        return Control(key, action, self.rng.choice(self.agents), force=self.rng.random() < 0.2)
