"""Checks the guarantees against what the simulated agents and clients observed."""

import json

from corral.actors.journal import reads
from corral.actors.workspace.jobs import interface
from corral.protocol.api.errors import ErrorCode
from corral.protocol.api.requests import Cancel, Control, Create, Run, SendPrompt
from corral.protocol.messages import base
from corral.protocol.messages.instructions import Abort, ExecuteTask, Turn
from corral.protocol.messages.journal import Load
from corral.protocol.storage import event_log
from tests.simulation.follow_ups import FollowUpChecker
from tests.simulation.probes import ProbeChecker
from tests.simulation.violations import check_invariant

FILE_STATE_BY_STATUS = {"active": "present", "archived": "packed", "removed": "absent"}
# No agent may run in a worktree during one of these.
EXCLUSIVE_JOB_NAMES = (
    interface.PackArchive.NAME,
    interface.RemoveWorktree.NAME,
    interface.CommitChanges.NAME,
    interface.HandBackChanges.NAME,
    interface.CompareChanges.NAME,
    interface.DeleteWorktree.NAME,
)


class InvariantChecker:
    def __init__(self, simulation):
        self.simulation = simulation
        self.follow_ups, self.probes = FollowUpChecker(simulation), ProbeChecker(simulation)
        self.key_by_tag = {}  # by prompt tag: the key that last dispatched it
        self.cancel_acknowledged = {}  # by key: the time
        self.cancel_settled = set()
        self.final_results = {}  # by (key, phases): the result that must not change
        self.acknowledged = set()
        self.lineages = {}  # by key: its ancestors at its latest instruction
        self.creations = {}
        self.resolved_at = {}  # by agent id: the time of its latest `resolve`

    @property
    def _db(self):
        return self.simulation.cluster.db

    def _get_fence(self, key):
        row = self._db.execute("SELECT fence FROM operations WHERE key = ?", (key,))
        return (row.fetchone() or [None])[0]

    def _iter_lineage(self, key):
        while key is not None:
            yield key
            query = "SELECT parent FROM operations WHERE key = ?"
            key = (self._db.execute(query, (key,)).fetchone() or [None])[0]

    def _list_calls(self, request_type):
        return [
            call
            for call in self.simulation.clients.calls.values()
            if isinstance(call.request, request_type)
        ]

    def check_step(self, actor, event, effects):
        if actor == base.ADMISSION:
            self.probes.record_admission_step(event, effects)
        for effect in effects:
            instruction = getattr(effect, "message", None)
            if isinstance(instruction, ExecuteTask):
                # An ancestor that is linked later cannot cancel this instruction.
                self.lineages[instruction.key] = list(self._iter_lineage(instruction.key))
            if isinstance(instruction, Abort):
                key = instruction.instruction.key
                current_phase = reads.load_key(self._db, Load(key), 0).record.current_phase
                is_stored = self._get_fence(key) or (current_phase and current_phase.abort_reason)
                check_invariant(
                    is_stored, "canceled stays canceled", f"{key} aborted before its fence"
                )
            elif isinstance(instruction, ExecuteTask) and isinstance(instruction.task, Turn):
                if instruction.task.prompt and not instruction.task.index:
                    self.key_by_tag[instruction.task.prompt.split()[1]] = instruction.key
                canceled = [
                    ancestor
                    for ancestor in self._iter_lineage(instruction.key)
                    if ancestor in self.cancel_acknowledged
                ]
                check_invariant(
                    not canceled,
                    "canceled stays canceled",
                    f"{instruction.key} was dispatched after a cancel",
                )

    def _check_not_canceled(self, key, action):
        lineage = self.lineages.get(key) or self._iter_lineage(key)
        settled = [ancestor for ancestor in lineage if ancestor in self.cancel_settled]
        check_invariant(
            not settled, "canceled stays canceled", f"{action} after the cancel of {settled}"
        )

    def check_launch(self, tree):
        key = tree.launch_request.key
        self._check_not_canceled(key, f"{key} launched {tree.name}")
        others = [
            other.name
            for other in self._list_live_trees()
            if other.agent_id == tree.agent_id and other != tree
        ]
        check_invariant(not others, "stopped means stopped", f"{tree.name} started beside {others}")
        self.follow_ups.check_launch(tree, self._list_live_trees())
        if worktree := self.simulation.get_worktree(tree.cwd):
            is_ready = worktree.state == "present" and not worktree.needs_setup
            check_invariant(is_ready, "nothing is lost", f"{tree.name} started in {worktree}")

    def check_job(self, job):
        name = job.work.name
        agent_ids = {agent_id for (agent_id,) in self._db.execute("SELECT id FROM agents")}
        # The idle process of a canceled creation is exempt: it never gets a prompt.
        trees = [
            other for other in self._list_live_trees() if other.agent_id in agent_ids or other.turns
        ]
        tree_names = [other.name for other in trees if other.cwd == job.root]
        moves_files = name in EXCLUSIVE_JOB_NAMES
        check_invariant(
            not (moves_files and tree_names), "nothing is lost", f"{name} ran under {tree_names}"
        )
        destroys_work = name == "remove.remove" and job.worktree.has_work
        check_invariant(not destroys_work, "nothing is lost", f"{job.name} removes work")
        jobs = self.simulation.job_trees.values()
        others = [
            other.name
            for other in jobs
            if other.running and other.root == job.root and other != job
        ]
        check_invariant(not others, "stopped means stopped", f"{job.name} started beside {others}")

    def check_prompt(self, turn):
        self.follow_ups.check_prompt(turn)
        key = self.key_by_tag[turn.tag]
        self._check_not_canceled(key, f"{turn.tag} was delivered")
        self.probes.check_prompt(key)

    def check_verify(self, tree, tag):
        self._check_not_canceled(self.key_by_tag[tag], f"{tag} was checked")
        self.follow_ups.check_verify(tree, tag)

    def check_stop_request(self, turn):
        check_invariant(self._has_stop_cause(turn), "a late abort", f"{turn.tag} was asked to stop")

    def _has_stop_cause(self, turn):
        key, tree = self.key_by_tag[turn.tag], turn.tree
        if (
            self._get_fence(key)
            or tree.expired
            or self.simulation.has_disk_or_clock_fault
            or self._is_evicted(tree)
        ):
            return True
        own_calls = [
            call for call in self._list_calls(Run | SendPrompt | Create) if call.request.key == key
        ]
        prompted_at = self.follow_ups.turns_by_tag[turn.tag][0].started_at
        for call in self._list_calls(Control | SendPrompt):
            request = call.request
            if request.agent != tree.agent_id or request.key == key:
                continue
            if isinstance(request, SendPrompt):
                if request.busy == "interrupt":
                    return True
                continue
            since = prompted_at if request.action == "interrupt" else own_calls[0].sent_at
            has_ended = call.operation is not None and call.operation.outcome != "pending"
            if not has_ended or call.answered_at >= since:
                return True
        return False

    def _is_evicted(self, tree):
        """Its workspace, or the run that made it, was to be archived."""
        query = "SELECT 1 FROM operations WHERE key LIKE 'archive-%-' || ?"
        return bool(self._db.execute(query, (tree.agent_id,)).fetchone())

    def _list_live_trees(self):
        """Exclude trees whose exit cannot be confirmed, once a user has resolved them."""
        return [
            tree
            for tree in self.simulation.agent_trees
            if tree.has_processes and not (tree.exit_event and tree.agent_id in self.resolved_at)
        ]

    def check_reply(self, call, operation):
        request, key = call.request, operation.key
        if operation.phases:
            self.acknowledged.add(key)
        if isinstance(request, Cancel):
            self.cancel_acknowledged.setdefault(key, self.simulation.timeline.time)
        if operation.outcome == "unknown":
            is_keeper_lost = any(
                tree.exit_event and tree.exit_event.proof == "lost"
                for tree in self.simulation.all_trees
            )
            check_invariant(
                is_keeper_lost or self.simulation.has_rebooted,
                "nothing is lost",
                f"{key} is unknown for no reason",
            )
        if operation.outcome == "settled":
            self._check_stopped(call, operation)
            if not isinstance(request, Run | Create | SendPrompt) or not operation.fenced:
                self._check_result(operation)  # otherwise it may describe a rejected phase

    def _check_stopped(self, call, operation):
        request, key = call.request, operation.key
        if isinstance(request, Cancel):
            self.cancel_settled.add(key)
        for tag in self._list_tags(key):
            checks = [turn.check for turn in self.follow_ups.turns_by_tag[tag] if turn.check]
            is_checking = any(check.running for check in checks)
            check_invariant(not is_checking, "stopped means stopped", f"{key} settled in its check")
        for tree in self._list_live_trees():
            launch_request = tree.launch_request
            last_user = self.key_by_tag[tree.turns[-1].tag] if tree.turns else launch_request.key
            if tree.turn and last_user == key:
                check_invariant(False, "stopped means stopped", f"{key} is settled in mid-turn")
            is_reused = any(
                other.request.agent == tree.agent_id and other.request.key != last_user
                for other in self._list_calls(SendPrompt)
            )
            if isinstance(request, Cancel) and key in self._iter_lineage(last_user):
                may_be_alive = not tree.turn and is_reused
            elif (
                isinstance(launch_request, Run)
                and launch_request.key == key
                and not launch_request.keep
            ):
                may_be_alive = False
            elif isinstance(request, Control) and request.agent == tree.agent_id:
                may_be_alive = request.action == "interrupt" or operation.result != "succeeded"
                may_be_alive |= tree.started_at >= call.sent_at or self._has_later_prompt(
                    tree, call
                )
            else:
                continue
            check_invariant(
                may_be_alive, "stopped means stopped", f"{key} is settled, but {tree.name} is alive"
            )

    def _has_later_prompt(self, tree, control):
        """A later prompt may legitimately have overtaken the stop."""
        return any(
            call.request.agent == tree.agent_id
            and (
                call.operation is None
                or call.answered_at >= control.sent_at
                or not call.request.wait
            )
            for call in self._list_calls(SendPrompt)
        )

    def _check_result(self, operation):
        key, result = operation.key, operation.result
        if operation.phases and not self._may_run_again(operation):
            first_result = self.final_results.setdefault((key, operation.phases), result)
            check_invariant(
                first_result == result,
                "canceled stays canceled",
                f"{key} went from {first_result} to {result}",
            )
        if operation.phases == ("send",) and result == "canceled" and not operation.fenced:
            check_invariant(
                self._has_indirect_cancel(operation), "a late abort", f"{key} was never canceled"
            )
        if operation.phases == ("create",) and result == "succeeded":
            request = next(
                call.request for call in self._list_calls(Create) if call.request.key == key
            )
            first_agent_id = self.creations.setdefault(
                request.creation_key or key, operation.agent_id
            )
            check_invariant(
                first_agent_id == operation.agent_id, "at most once", f"{key} made a second agent"
            )
        for tag in self._list_tags(key):
            self._check_turn(operation, tag)

    def _list_tags(self, key):
        return [tag for tag, sender in self.key_by_tag.items() if sender == key]

    def _may_run_again(self, operation):
        """A repeat retries an undelivered failure, and continues after an outage."""
        code = operation.error and operation.error.code
        if operation.result != "failed" or code == ErrorCode.VERIFY_FAILED:
            return operation.result == "failed" and not operation.delivered
        return not operation.delivered or self.simulation.vendor.outage_count > 0

    def _has_indirect_cancel(self, operation):
        """Whether its agent, its workspace or a shared message id may have canceled it."""
        requests = [call.request for call in self._list_calls(Control | SendPrompt)]
        return self.simulation.clients.uses_worktrees or any(
            isinstance(request, Control) or request.busy == "interrupt" or request.message_id
            for request in requests
            if request.agent == operation.agent_id
        )

    def _check_turn(self, operation, tag):
        key, turns = operation.key, self.follow_ups.turns_by_tag[tag]
        if key in self.simulation.resolved or not {"run", "send"} & set(operation.phases):
            return
        has_acted = any(turn.token_count for turn in turns)
        check_invariant(
            operation.delivered or not has_acted, "no guessing", f"{key} denies a delivery"
        )
        if operation.result == "succeeded":
            check_invariant(
                self.follow_ups.is_complete(tag),
                "no guessing",
                f"{key} succeeded without an answer and a passed check",
            )
            is_complete = operation.text == f"answer {tag}"
            check_invariant(is_complete, "nothing is lost", f"{key} answered {operation.text!r}")
        elif self.follow_ups.is_complete(tag) and operation.phases[0] != "create":
            is_exempt = self._has_stop_cause(turns[-1]) or any(
                tree and tree.exit_event and tree.exit_event.proof != "empty"
                for tree in (turns[-1].tree, turns[-1].check)
            )
            check_invariant(
                is_exempt, "nothing is lost", f"{key} was complete, but is {operation.result}"
            )
        self.follow_ups.check_result(operation, tag)

    def may_lack_phases(self, operation):
        return False

    def check_final_state(self, operations):
        for key in sorted(self.acknowledged):
            is_known = operations[key].phases or self.may_lack_phases(operations[key])
            check_invariant(is_known, "nothing is lost", f"{key} was forgotten")
        for tag, key in self.key_by_tag.items():
            self.follow_ups.check_usage(operations[key], tag)
        statuses = dict(self._db.execute("SELECT id, status FROM workspaces"))
        # The operation's notes then report that a job failed.
        jobs = self.simulation.job_trees.values()
        failed_roots = {
            job.root
            for job in jobs
            if job.exit_event.proof != "empty"
            or job.exit_event.problem
            or (job.expired and job.work.name == interface.CleanUpQueue.NAME)
        }
        for root, worktree in self.simulation.worktrees.items():
            status = statuses.get(root.rpartition("/")[2], "removed")
            is_exempt = root in failed_roots and status in FILE_STATE_BY_STATUS
            is_consistent = is_exempt or worktree.state == FILE_STATE_BY_STATUS.get(status)
            check_invariant(
                is_consistent, "no guessing", f"{root} is {status}, its files {worktree.state}"
            )
        for agent_id in sorted({tree.agent_id for tree in self.simulation.agent_trees}):
            lines = event_log.read_lines(
                self.simulation.cluster.home.get_event_log_path(agent_id), 0
            )
            events = [json.loads(line) for line in lines]
            numbers = [event["seq"] for event in events]
            check_invariant(
                numbers == list(range(1, len(events) + 1)), "nothing is lost", f"log {numbers}"
            )
            logged_text = "".join(event["text"] for event in events if event["type"] == "text")
            prompt_count = sum(
                sum(turn.token_count > 0 for turn in other.turns)
                for other in self.simulation.agent_trees
                if other.agent_id == agent_id
            )
            is_logged_once = (
                logged_text.count("answer ") == prompt_count
                or self.simulation.has_rebooted
                or self.simulation.has_disk_or_clock_fault
            )
            check_invariant(
                is_logged_once,
                "nothing is lost",
                f"{agent_id} logged {logged_text!r} for {prompt_count} prompts",
            )
