"""The gateway's part in batches: routing, environment files, starting tasks and stopping."""

from msgspec.structs import replace

from corral.protocol.api.errors import ErrorCode
from corral.protocol.api.requests import ReadBatch, SendPrompt, Shutdown, SubmitBatch
from corral.protocol.messages import base
from corral.protocol.messages.batches import StartTask
from corral.protocol.messages.calls import (
    ClientRequest,
    ClientResponse,
    DeleteEnvironment,
    Quit,
    RetainEnvironments,
)
from tests.simulation.batching.clients import TaskCall
from tests.simulation.clients import SimulatedGateway
from tests.simulation.violations import check_invariant


class BatchGateway(SimulatedGateway):
    def __init__(self, process):
        super().__init__(process)
        self._simulation, self._is_shutting_down = process.cluster.simulation, False

    def route_call(self, call):
        request, simulation = call.request, self._simulation
        if self._is_shutting_down and isinstance(request, SubmitBatch | SendPrompt):
            return simulation.timeline.call_later(1, self.clients.resend_calls, self.process)
        if not isinstance(request, SubmitBatch | ReadBatch | Shutdown):
            return self.clients.send_to_fence(self.process, call)
        reply_to = self.clients.open_call(self.process, call)
        message = ClientRequest(reply_to, request, simulation.grace_periods)
        if isinstance(request, SubmitBatch):
            simulation.batch_environments.add(reply_to.name)
            deadline = request.limits.timeout and simulation.timeline.time + request.limits.timeout
            address = base.get_batch_address(request.key)
            self.process.send(address, replace(message, deadline=deadline))
        elif isinstance(request, Shutdown):
            self._is_shutting_down = True
            self.process.send(base.SHUTDOWN, message)
        else:
            self.process.send(base.JOURNAL, message)
            simulation.timeline.call_later(1, self._stop_following, call, message)

    def _stop_following(self, call, message):
        if call.answered_at is None and call.request.follow:
            request = replace(call.request, follow=False)
            self.process.deliver_message(base.JOURNAL, replace(message, request=request))

    def handle(self, message):
        match message:
            case StartTask():
                return self._start_task(message)
            case ClientResponse(name, reply):
                if isinstance(call := self.clients.call_by_reply_name[name], TaskCall):
                    self.clients.handle_task_reply(call, reply)
                    response = ClientResponse(call.requester.name, reply)
                    return self.process.send(call.requester.to, response)
            case DeleteEnvironment(name):
                self._simulation.batch_environments.discard(name)
            case RetainEnvironments(names):
                self._simulation.batch_environments &= names
            case Quit(confirmed=True):
                self._simulation.timeline.call_later(0, self._simulation.stop_daemon)
            case Quit():
                self._is_shutting_down = False
        super().handle(message)

    def _start_task(self, start):
        if self._is_shutting_down:
            effect = start.reply_to.make_error_reply(ErrorCode.DAEMON_UNAVAILABLE, "It stops.")
            return self.process.send(effect.to, effect.message)
        check_invariant(
            start.submission.environment in self._simulation.batch_environments,
            "nothing is lost",
            f"the environment of {start.run.key} was deleted before it started",
        )
        call = self.clients.add_task_call(start)
        self.clients.send_to_fence(self.process, call, is_comparison=start.is_comparison)
