"""The dependency graph of a batch's unfinished tasks. It shrinks as they end."""

from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import chain, islice

from msgspec import Struct, field
from msgspec.structs import replace

from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.messages.batches import TaskSummary
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.batches import TaskState


class TaskNode(Struct, omit_defaults=True):
    index: int  # its position in the plan
    state: TaskState = TaskState()
    dependent_ids: Unredacted[list[str]] = field(default_factory=list)
    blocker_count: int = 0  # its dependencies that have not ended
    unmet_id: Unredacted[str | None] = None  # a dependency that ended without success
    is_recovered: bool = False  # a restart of the daemon interrupted its start

    def record_unmet_dependency(self, task_id: str) -> None:
        """The task's error names the first such dependency."""
        self.unmet_id = self.unmet_id or task_id

    @property
    def blocked_state(self) -> TaskState:
        message = f"It comes after {self.unmet_id!r}, which has not succeeded."
        return replace(self.state, error=ErrorInfo(ErrorCode.DEPENDENCY_FAILED, message))


class Schedule(Struct):
    nodes: dict[str, TaskNode] = field(default_factory=dict)  # by task id
    ready_heap: Unredacted[list[tuple[int, str]]] = field(default_factory=list)  # index and id
    # The tasks whose reply is awaited. A later submission may have removed one from `nodes`.
    running: dict[str, TaskState] = field(default_factory=dict)
    unsaved_states: dict[str, TaskState] = field(default_factory=dict)
    # The round's key is fenced. A Run then starts nothing, and records the cause under its own key.
    is_fenced: bool = False
    total_blocker_count: int = 0  # the sum over `nodes`

    @property
    def is_finished(self) -> bool:
        return not (self.nodes or self.running)

    @property
    def has_blocked_task(self) -> bool:
        return self.total_blocker_count > 0

    def rebuild(self, tasks: Sequence[TaskSummary]) -> None:
        """Replace the graph. `tasks` is the whole plan, in its order."""
        self.nodes, self.ready_heap = {}, []
        for index, task in enumerate(tasks):
            if task.id in self.running or self._is_unfinished(task):
                self.nodes[task.id] = TaskNode(index, self.running.get(task.id, task.state))
        succeeded_ids = {task.id for task in tasks if task.has_succeeded}
        for task in tasks:
            if node := self.nodes.get(task.id):
                for other_id in task.after:
                    if other := self.nodes.get(other_id):
                        other.dependent_ids.append(task.id)
                        node.blocker_count += 1
                    elif other_id not in succeeded_ids:
                        node.record_unmet_dependency(other_id)
        self.total_blocker_count = sum(node.blocker_count for node in self.nodes.values())
        self._release_tasks([id for id, node in self.nodes.items() if not node.blocker_count])
        for task_id, node in self.nodes.items():
            if node.state.stage == "ended":  # its dependency has succeeded after all
                self._set_state(task_id, replace(node.state, stage="waiting", error=None))

    def pop_ready(self) -> str:
        return heappop(self.ready_heap)[1]

    def list_next_ids(self, count: int) -> list[str]:
        """Return up to `count` ids: of ready tasks, then of the dependents of running ones."""
        running_nodes = filter(None, map(self.nodes.get, self.running))
        dependent_ids = (
            task_id
            for node in running_nodes
            for task_id in node.dependent_ids
            if task_id in self.nodes and not self.nodes[task_id].unmet_id
        )
        ready_ids = (task_id for _, task_id in self.ready_heap)
        return list(dict.fromkeys(islice(chain(ready_ids, dependent_ids), count)))

    def mark_running(self, task_id: str) -> None:
        state = replace(self.nodes[task_id].state, stage="running", error=None)
        self._set_state(task_id, state)
        self.running[task_id] = state

    def requeue_task(self, task_id: str, state: TaskState) -> None:
        """Make a running task wait again, because its request started nothing."""
        del self.running[task_id]
        if node := self.nodes.get(task_id):
            self._set_state(task_id, replace(state, stage="waiting"))
            self._release_tasks([] if node.blocker_count else [task_id])

    def end_task(self, task_id: str, state: TaskState, has_succeeded: bool = False) -> None:
        self.running.pop(task_id, None)
        if task_id in self.nodes:
            self._release_tasks(self._remove_node(task_id, state, has_succeeded))

    def take_unsaved_states(self) -> dict[str, TaskState]:
        states, self.unsaved_states = self.unsaved_states, {}
        return states

    def _is_unfinished(self, task: TaskSummary) -> bool:
        """A correction or `resolve` may since have made a failed dependency succeed."""
        error = task.state.error
        is_blocked = error is not None and error.code == ErrorCode.DEPENDENCY_FAILED
        return task.state.stage != "ended" or (is_blocked and not self.is_fenced)

    def _release_tasks(self, task_ids: list[str]) -> None:
        """Queue or end these tasks, whose dependencies have all ended."""
        while task_ids:
            node = self.nodes[task_id := task_ids.pop()]
            if task_id in self.running or node.state.stage == "running":
                continue
            if node.unmet_id and not self.is_fenced:
                task_ids += self._remove_node(task_id, node.blocked_state, has_succeeded=False)
            else:
                heappush(self.ready_heap, (node.index, task_id))

    def _remove_node(self, task_id: str, state: TaskState, has_succeeded: bool) -> list[str]:
        """Return the ids of the dependents for which it was the last blocker."""
        self._set_state(task_id, replace(state, stage="ended"))
        node, unblocked_ids = self.nodes.pop(task_id), []
        self.total_blocker_count -= node.blocker_count  # a rebuild may block a running task
        for dependent_id in node.dependent_ids:
            if dependent := self.nodes.get(dependent_id):
                dependent.blocker_count -= 1
                self.total_blocker_count -= 1
                if not has_succeeded:
                    dependent.record_unmet_dependency(task_id)
                if not dependent.blocker_count:
                    unblocked_ids.append(dependent_id)
        return unblocked_ids

    def _set_state(self, task_id: str, state: TaskState) -> None:
        node = self.nodes[task_id]
        if state != node.state:
            node.state = self.unsaved_states[task_id] = state
