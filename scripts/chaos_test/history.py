"""The logs of one run, indexed by key for the audit."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from corral.protocol.api.results import Operation
from scripts.chaos_test.records import (
    KEYED_ACTIONS,
    OUTAGE_PROVIDERS,
    AgentAction,
    Fault,
    Request,
    RequestEntry,
    ResponseEntry,
)


@dataclass(frozen=True)
class Observation:
    """An Operation that a client received, with the log entries of that call."""

    request_entry: RequestEntry
    response: ResponseEntry
    operation: Operation

    @property
    def is_settled(self) -> bool:
        return self.operation.outcome == "settled" and self.operation.result is not None

    @property
    def is_final(self) -> bool:
        """False for a failure that a repeat may retry: undelivered, or else after an outage."""
        operation = self.operation
        may_run_again = not operation.delivered or operation.provider in OUTAGE_PROVIDERS
        return self.is_settled and not (operation.result == "failed" and may_run_again)

    @property
    def is_unproven_cancel(self) -> bool:
        """A late cancel retains the result, but may not confirm the idle process's exit."""
        operation = self.operation
        return operation.outcome == "unknown" and operation.fenced and operation.result is not None

    @property
    def is_fenced(self) -> bool:
        return self.operation.fenced or self.request_entry.request.action == "cancel"


@dataclass
class KeyHistory:
    """The calls for one key. Each `*_at` is the first time at which its condition held.

    The properties are cached, so read them only after all entries have been added.
    """

    name: str
    request: Request = field(default_factory=lambda: Request("inspect"))  # its first keyed request
    requested_at: float = math.inf
    cancel_requested: bool = False
    observations: list[Observation] = field(default_factory=list)

    @cached_property
    def settled_observations(self) -> list[Observation]:
        return [observation for observation in self.observations if observation.is_settled]

    @cached_property
    def acknowledged_at(self) -> float:
        return _get_earliest_time(
            observation
            for observation in self.observations
            if observation.operation.phases or observation.is_fenced
        )

    @cached_property
    def fenced_at(self) -> float:
        return _get_earliest_time(
            observation for observation in self.observations if observation.is_fenced
        )

    @cached_property
    def cancel_confirmed_at(self) -> float:
        return _get_earliest_time(
            observation
            for observation in self.observations
            if observation.is_fenced and observation.operation.outcome == "settled"
        )

    @cached_property
    def finalized_at(self) -> float:
        return _get_earliest_time(
            observation for observation in self.observations if observation.is_final
        )

    @cached_property
    def final(self) -> Operation | None:
        return next(
            (observation.operation for observation in self.observations if observation.is_final),
            None,
        )

    @cached_property
    def workspace_ids(self) -> set[str]:
        """A key that runs again creates a new worktree."""
        reported_ids = (observation.operation.workspace_id for observation in self.observations)
        return set(filter(None, (self.request.workspace, *reported_ids)))

    @cached_property
    def agent_ids(self) -> set[str]:
        return set(
            filter(None, (observation.operation.agent_id for observation in self.observations))
        )

    @property
    def archives_workspace(self) -> bool:
        request = self.request
        return request.action == "workspace_archive" or bool(request.options.get("archive"))


def _get_earliest_time(observations: Iterable[Observation]) -> float:
    return min((observation.response.time for observation in observations), default=math.inf)


class History:
    def __init__(
        self,
        entries: Iterable[RequestEntry | ResponseEntry],
        actions: Iterable[AgentAction],
        faults: Iterable[Fault] = (),
    ) -> None:
        self.keys: dict[str, KeyHistory] = {}
        self.calls: list[tuple[RequestEntry, ResponseEntry]] = []
        self.unanswered: dict[str, RequestEntry] = {}
        for entry in sorted(entries, key=lambda entry: entry.time):
            if isinstance(entry, RequestEntry):
                self._add_request(entry)
            else:
                self._add_response(self.unanswered.pop(entry.call_id), entry)

        self.keys_by_script: dict[str, list[KeyHistory]] = defaultdict(list)  # by `Script.name`
        # Only sends and CONTROL_ACTIONS name an agent.
        self.keys_by_agent: dict[str, list[KeyHistory]] = defaultdict(list)
        self._creators: dict[str, list[KeyHistory]] = defaultdict(list)  # by creation key
        self._workspace_users: dict[str, list[KeyHistory]] = defaultdict(list)  # by workspace id
        for key in self.keys.values():
            if creation_key := key.request.options.get("creation_key"):
                self._creators[creation_key].append(key)
            for workspace_id in key.workspace_ids:
                self._workspace_users[workspace_id].append(key)
            if key.request.script:
                self.keys_by_script[key.request.script.name].append(key)
            if key.request.agent:
                self.keys_by_agent[key.request.agent].append(key)

        self._actions: dict[str, dict[str, list[AgentAction]]] = defaultdict(dict)
        self.first_actions: dict[str, AgentAction] = {}  # by process
        for action in actions:
            self._actions[action.kind].setdefault(action.name, []).append(action)
            self.first_actions.setdefault(action.process, action)

        self.keeper_kills: dict[str, float] = {}  # the time, by the keeper's name
        self._disk_full_intervals: list[tuple[float, float]] = []
        fill_times: dict[str, float] = {}  # by home
        for fault in faults:
            if fault.kind == "keeper_kill":
                self.keeper_kills[fault.target] = fault.time
            elif fault.kind == "disk_fill":
                fill_times[fault.home] = fault.time
            elif fault.kind == "disk_free":
                self._disk_full_intervals.append((fill_times.pop(fault.home), fault.time))

    def was_disk_full(self, start_time: float, end_time: float) -> bool:
        return any(
            fill_time < end_time and start_time < free_time
            for fill_time, free_time in self._disk_full_intervals
        )

    def has_launched(self, agent_id: str, start_time: float, end_time: float) -> bool:
        return any(
            first_action.agent == agent_id
            and first_action.kind == "started"
            and start_time < first_action.time < end_time
            for first_action in self.first_actions.values()
        )

    def list_aliases(self, key: KeyHistory) -> list[KeyHistory]:
        """Return `key` and its aliases: the keys with the same message ID or creation key."""
        if script := key.request.script:
            return self.keys_by_script[script.name]
        return self._creators.get(key.request.options.get("creation_key", ""), [key])

    def list_workspace_users(self, key: KeyHistory) -> list[KeyHistory]:
        return [
            other
            for workspace_id in key.workspace_ids
            for other in self._workspace_users[workspace_id]
        ]

    @cached_property
    def surviving_ids(self) -> set[str]:
        """The ids of the agents and workspaces that were not rolled back."""
        finals = (key.final for key in self.keys.values() if key.final)
        committed = (final for final in finals if final.delivered or final.result == "succeeded")
        return {
            object_id
            for final in committed
            for object_id in (final.agent_id, final.workspace_id)
            if object_id
        }

    def list_own_launches(self, key: KeyHistory, kind: str) -> list[AgentAction]:
        """Aliases share an environment, so their launches cannot be attributed to one key."""
        return self.get_actions(kind).get(key.name, []) if len(self.list_aliases(key)) == 1 else []

    def may_launch(self, name: str, timestamp: float) -> bool:
        return any(self.may_act(alias, timestamp) for alias in self.list_aliases(self.keys[name]))

    def may_act(self, key: KeyHistory, timestamp: float) -> bool:
        """Whether no cancel forbids work under `key` to start at `timestamp`."""
        return key.requested_at < timestamp and all(
            key.requested_at < ancestor.fenced_at and timestamp < ancestor.cancel_confirmed_at
            for ancestor in self.iterate_lineage(key)
        )

    def get_actions(self, kind: str) -> dict[str, list[AgentAction]]:
        """Return the agent actions of `kind`, by name."""
        return self._actions[kind]

    def list_task_actions(self, script_name: str) -> list[AgentAction]:
        """Return the turns, outages and checks of one message, in order."""
        kinds = ("prompted", "followed_up", "outage", "check_failed", "check_passed")
        actions = (action for kind in kinds for action in self._actions[kind].get(script_name, ()))
        return sorted(actions, key=lambda action: action.time)

    def iterate_lineage(self, key: KeyHistory) -> Iterator[KeyHistory]:
        """Yield `key`, then its ancestors."""
        yield key
        if parent := key.request.options.get("parent"):
            yield from self.iterate_lineage(self.keys[parent])

    def list_own_prompts(self, key: KeyHistory) -> list[AgentAction]:
        """Return the deliveries that can be attributed only to `key`."""
        script = key.request.script
        if script is None or len(self.keys_by_script[script.name]) > 1:
            return []
        return self.get_actions("prompted").get(script.name, [])

    def _add_request(self, request_entry: RequestEntry) -> None:
        self.unanswered[request_entry.call_id] = request_entry
        request = request_entry.request
        if request.key:
            key = self.keys.setdefault(request.key, KeyHistory(request.key))
            key.cancel_requested |= request.action == "cancel"
            if request.action in KEYED_ACTIONS and request_entry.time < key.requested_at:
                key.request, key.requested_at = request, request_entry.time

    def _add_response(self, request_entry: RequestEntry, response: ResponseEntry) -> None:
        self.calls.append((request_entry, response))
        if response.operation:
            self.keys[request_entry.request.key].observations.append(
                Observation(request_entry, response, response.operation)
            )
