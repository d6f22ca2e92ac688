"""Keepers as protocol/messages/keepers.py describes them."""

from corral.actors.runtime.interfaces import IOActor
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.messages import keepers

STOP_LEVELS = (None, "ask", "terminate", "kill")


class ProcessTree:
    """A keeper. A subclass is its command. The simulation owns it, so it outlives the daemon."""

    def __init__(self, simulation, name):
        self.simulation, self.name, self.rng = simulation, name, simulation.rng
        self.agent_id = keepers.get_owner_address(name).partition("/")[2]
        cgroup = "cgroup" if simulation.has_cgroups else None
        self.keeper = keepers.Keeper(0, 0, simulation.cluster.boot, cgroup or "subreaper", cgroup)
        self.client = None  # the attached SimulatedKeepers
        self.history = []  # every event, so that an adoption can replay it
        self.exit_event = self.stop_level = self.expired = self.exit_code = None
        self.limits = self.caller = None
        self.written = self.offset = 0
        self.started = self.running = self.ignores_stop = self.survives_sigkill = self.has_child = (
            False
        )
        self.turn = None  # the running ModelTurn of an agent
        self.started_at = self.cwd = None

    @property
    def has_processes(self):
        return self.running or self.has_child

    @property
    def launch_request(self):
        return self.simulation.clients.call_by_reply_name[self.caller].request

    def emit_event(self, message):
        self.history.append(message)
        if self.client:
            self.client.deliver_event(self.name, message)

    def get_status(self):
        fields = self.written, self.stop_level, self.expired, self.exit_code
        return keepers.TreeStatus(self.name, 1, *fields)

    def start(self, start):
        if self.started:
            return
        if self.simulation.should_inject("bad launch"):
            error = ErrorInfo(ErrorCode.COMMAND_NOT_FOUND, "No such program.")
            return self.record_exit(keepers.TreeExited(self.name, "empty", False, 0, error))
        self.started = self.running = True
        self.caller, self.cwd, self.started_at = (
            start.caller,
            start.cwd,
            self.simulation.timeline.time,
        )
        self.launch(start)
        self.emit_event(self.get_status())

    def launch(self, start):
        raise NotImplementedError

    def write_input(self, write):
        is_rejected = write.begins_turn and (self.stop_level or not self.running)
        if self.started and write.number == self.written + 1 and not is_rejected:
            self.written += 1
            if self.running:
                self.handle_input(write.data)

    def set_limits(self, limit):
        self.limits = limit
        for limit_name, due_at in (("deadline", limit.deadline), ("lease", limit.lease_until)):
            if due_at is not None:
                self.simulation.timeline.call_later(
                    due_at - self.simulation.timeline.time, self.expire_limit, limit, limit_name
                )

    def expire_limit(self, limit, limit_name):
        if limit is self.limits and not (self.expired or self.exit_event):
            self.expired = limit_name
            self.escalate_stop("ask" if self.client else "terminate", limit.grace_periods)
            self.emit_event(self.get_status())

    def escalate_stop(self, stop_level, grace_periods):
        if self.exit_event or STOP_LEVELS.index(stop_level) <= STOP_LEVELS.index(self.stop_level):
            return
        if not self.started:
            return self.record_exit(keepers.TreeExited(self.name, "empty", False, 0))
        self.stop_level, call_later = stop_level, self.simulation.timeline.call_later
        self.emit_event(self.get_status())
        if stop_level == "kill":
            return call_later(0.002, self.kill)
        grace_s = grace_periods.interrupt_s if stop_level == "ask" else grace_periods.terminate_s
        call_later(
            grace_s,
            self.escalate_stop,
            STOP_LEVELS[STOP_LEVELS.index(stop_level) + 1],
            grace_periods,
        )
        if stop_level == "terminate" and not self.ignores_stop:
            call_later(0.002, self.kill)

    def kill(self):
        if self.survives_sigkill and self.simulation.faults:
            return self.simulation.timeline.call_later(1, self.kill)
        self.has_child = False
        self.exit(-9)

    def exit(self, code):
        if self.running:
            self.running, self.exit_code, self.turn = False, code, None
        if self.has_child:
            self.escalate_stop("terminate", self.simulation.grace_periods)
        elif not self.exit_event:
            fields = {"written": self.written, "expired": self.expired, "exit_code": self.exit_code}
            self.record_exit(keepers.TreeExited(self.name, "empty", **fields))

    def record_exit(self, exit_event):
        self.exit_event = exit_event
        self.emit_event(exit_event)

    def lose_keeper(self, reboot=False):
        """Without a cgroup, a detached child is never found."""
        if not self.exit_event:
            self.running, self.turn = False, None
            self.has_child &= not (reboot or self.keeper.cgroup)
            proof = "swept" if self.keeper.cgroup and not reboot else "lost"
            self.record_exit(
                keepers.TreeExited(self.name, proof if self.started else "empty", self.started)
            )

    def write_output(self, data):
        if self.running:
            self.offset += len(data)
            self.emit_event(keepers.Output(self.name, data, self.offset, self.written))


class SimulatedKeepers(IOActor):
    def __init__(self, process):
        self.process, self.simulation, self.last_arrival_at = process, process.cluster.simulation, 0
        self.trees = self.simulation.retained_trees[process.name]
        for name in self.trees:
            process.send(keepers.get_owner_address(name), keepers.TreeFound(name))

    def deliver_event(self, name, message):
        clock = self.simulation.timeline
        self.last_arrival_at = max(
            self.last_arrival_at + 1e-6, clock.time + self.simulation.rng.expovariate(3000)
        )
        clock.call_later(
            self.last_arrival_at - clock.time,
            self.process.deliver_message,
            keepers.get_owner_address(name),
            message,
        )

    def handle(self, command):
        name = command.process
        tree = self.trees.get(name)
        match command:
            case keepers.Spawn() if tree is None:
                tree = self.trees[name] = self.simulation.create_tree(self.process.name, command)
                self.attach_tree(tree, 0, keepers.Spawned(name, tree.keeper))
            case keepers.Spawn():
                self.attach_tree(tree, 0, keepers.Spawned(name, tree.keeper))
            case keepers.Adopt() if tree is None:
                self.deliver_event(name, keepers.TreeExited(name, "empty", started=False))
            case keepers.Adopt():
                self.attach_tree(tree, command.offset)
            case keepers.Discard() if tree:
                tree.escalate_stop("kill", self.simulation.grace_periods)
                del self.trees[name]
            case _ if tree is None or tree.exit_event:
                pass
            case keepers.Start():
                tree.start(command)
            case keepers.Write():
                tree.write_input(command)
            case keepers.Limit():
                tree.set_limits(command)
            case keepers.Terminate():
                tree.escalate_stop(command.stop_level, command.grace_periods)
            case keepers.CloseInput():
                tree.close_input()
            case keepers.ListProcesses():
                self.deliver_event(name, keepers.ProcessesListed(name, (2,) * tree.has_child))

    def attach_tree(self, tree, offset, *initial_events):
        """Deliver the unread output, with any expiry in order, and then the current status."""
        tree.client = self
        expiry = next((event for event in tree.history if getattr(event, "expired", None)), None)
        unread = [
            event
            for event in tree.history
            if event is expiry or getattr(event, "offset", 0) > offset
        ]
        status_events = (
            [tree.exit_event or tree.get_status()] if tree.started or tree.exit_event else []
        )
        for message in (*initial_events, *unread, *status_events):
            self.deliver_event(tree.name, message)

    def close(self):
        for tree in self.trees.values():
            tree.client = None
            if not tree.started:
                tree.escalate_stop("kill", self.simulation.grace_periods)
