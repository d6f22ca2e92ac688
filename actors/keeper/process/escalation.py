"""Stop escalation: ask, terminate, kill. It runs in the keeper, so it needs no daemon."""

import signal

from corral.actors.keeper import cgroup, process_tree
from corral.actors.keeper.records import ASK, KILL, TERMINATE, KeeperStatus

NEVER = float("inf")
_MIN_RETRY_S = 0.001
_MAX_RETRY_S = 1.0
_CGROUP_KILL_AFTER_S = 0.01


class StopEscalation:
    """Raises `status.stop_level`, and never lowers it. Not called once the tree is empty."""

    def __init__(
        self, keeper: process_tree.Process, cgroup_path: str | None, status: KeeperStatus
    ) -> None:
        self._keeper = keeper
        self._cgroup = cgroup_path
        self._status = status
        self._kill_started_at = NEVER
        self.grace_periods_s = (0.0, 0.0)  # for ASK and TERMINATE
        self.due_at = NEVER

    def escalate_to(self, stop_level: int, now: float) -> None:
        if stop_level <= self._status.stop_level:
            return
        self._status.stop_level = stop_level
        if stop_level == ASK:  # the owner sends the interrupt, in the agent's own protocol
            self.due_at = now + self.grace_periods_s[0]
        elif stop_level == TERMINATE:
            for process in process_tree.walk_tree(self._keeper):
                process.send_signals(signal.SIGTERM, signal.SIGCONT)
            self.due_at = now + self.grace_periods_s[1]
        else:
            self._kill_started_at = now
            self._kill_tree(now)

    def handle_timeout(self, now: float) -> None:
        if self._status.stop_level == KILL:
            self._kill_tree(now)
        else:
            self.escalate_to(self._status.stop_level + 1, now)

    def handle_child_exit(self) -> None:
        """The children of the exited process have been reparented to the keeper."""
        if self._status.stop_level == KILL:
            process_tree.kill_own_children()

    def _kill_tree(self, now: float) -> None:
        process_tree.kill_own_children()
        for process in process_tree.walk_tree(self._keeper):
            process.send_signals(signal.SIGKILL)
        elapsed_s = now - self._kill_started_at
        # cgroup.kill is delayed because the keeper must first leave the cgroup, which is slow.
        if self._cgroup and elapsed_s >= _CGROUP_KILL_AFTER_S and cgroup.leave(self._cgroup):
            cgroup.kill(self._cgroup)
        self.due_at = now + min(max(elapsed_s, _MIN_RETRY_S), _MAX_RETRY_S)
