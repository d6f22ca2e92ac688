"""Checks the turns of each task: after an outage, after a failed check, and by a fallback agent."""

from collections import defaultdict

from corral.actors.fence.follow_ups import CONTINUE_PROMPT
from corral.actors.journal import reads
from corral.protocol.api.errors import ErrorCode
from corral.protocol.api.requests import Control, Run, SendPrompt
from corral.protocol.messages import base
from corral.protocol.messages.journal import Load
from tests.simulation.violations import check_invariant

_AT_MOST_ONCE, _NOTHING_LOST = "at most once", "nothing is lost"


class FollowUpChecker:
    def __init__(self, simulation):
        self.simulation = simulation
        self.turns_by_tag = defaultdict(list)

    def check_prompt(self, turn):
        tag, clients = turn.tag, self.simulation.clients
        check_invariant(tag, _NOTHING_LOST, f"{turn.tree.name} has no task to continue")
        request, earlier_turns = clients.prompt_requests[tag], self.turns_by_tag[tag]
        failed_checks = [earlier.check for earlier in earlier_turns if earlier.check]
        if earlier_turns:
            self._check_may_follow(turn, earlier_turns[-1])
            self._check_not_stopped(turn, earlier_turns[-1])
        check_invariant(
            len(failed_checks) < (request.attempts or 1),
            _AT_MOST_ONCE,
            f"{tag} got a turn after {len(failed_checks)} attempts",
        )
        # The model must get each of these texts once in a conversation.
        known_text = " ".join(other.text for other in turn.conversation if other.tag == tag)
        new_text = turn.text.replace(repr(request.prompt), "")  # a quote only identifies the task
        for text in (request.prompt, *(check.output for check in failed_checks[-1:])):
            count = (text in known_text) + (text in new_text)
            check_invariant(count, _NOTHING_LOST, f"{turn.tree.name} lacks {text!r}")
            check_invariant(count == 1, _AT_MOST_ONCE, f"{turn.tree.name} got {text!r} twice")
        if not known_text and any(earlier.token_count for earlier in earlier_turns):
            is_handover = turn.text != request.prompt and turn.tree.provider in request.fallback
            check_invariant(is_handover, _AT_MOST_ONCE, f"{tag} was begun again: {turn.text!r}")
        earlier_turns.append(turn)

    def _check_may_follow(self, turn, previous):
        has_failed_check = previous.check and previous.check.exit_code == 1
        check_invariant(
            previous.stop_reason == "outage"
            or (has_failed_check and CONTINUE_PROMPT not in turn.text),
            _AT_MOST_ONCE,
            f"{turn.tag} was delivered again, after {previous.stop_reason}: {turn.text!r}",
        )
        if turn.tree.provider != previous.tree.provider and previous.token_count:
            check_invariant(
                turn.tree.cwd == previous.tree.cwd, _NOTHING_LOST, f"{turn.tag} changed directory"
            )

    def _check_not_stopped(self, turn, previous):
        """Only a repeat of its key may continue a task after a `stop` of its agent."""
        tag, calls = turn.tag, self.simulation.clients.calls.values()
        check_invariant(
            not previous.was_asked_to_stop,
            "canceled stays canceled",
            f"{tag} was followed up after its turn was asked to stop",
        )
        stop_times = [
            call.sent_at
            for call in calls
            if isinstance(call.request, Control)
            and call.request.action != "interrupt"
            and call.request.agent == turn.tree.agent_id
            and call.operation
            and (call.operation.outcome, call.operation.result) == ("settled", "succeeded")
        ]
        check_invariant(
            self._is_repeated(tag)
            or not any(sent_at > previous.started_at for sent_at in stop_times),
            "canceled stays canceled",
            f"{tag} was followed up after a stop",
        )

    def _is_repeated(self, tag):
        clients = self.simulation.clients
        requests = (call.request for call in clients.calls.values())
        prompts = [request.prompt for request in requests if isinstance(request, Run | SendPrompt)]
        return prompts.count(clients.prompt_requests[tag].prompt) > 1

    def check_launch(self, tree, live_trees):
        request = tree.launch_request
        if isinstance(request, Run) and tree.provider in request.fallback:
            names = [
                other.name
                for other in live_trees
                if other is not tree and other.launch_request.key == request.key
            ]
            check_invariant(
                not names, "stopped means stopped", f"the fallback {tree.name} ran beside {names}"
            )
        check_invariant(
            tree.caller not in self.simulation.deleted_environments,
            _NOTHING_LOST,
            f"the environment of {request.key} was deleted before {tree.name} started",
        )

    def check_verify(self, tree, tag):
        turn = self.turns_by_tag[tag][-1]
        check_invariant(turn.check is None, _AT_MOST_ONCE, f"{tag} was checked twice")
        check_invariant(
            turn.stop_reason == "end_turn", "no guessing", f"{tag} was checked without an answer"
        )
        check_invariant(
            tree.caller not in self.simulation.deleted_environments,
            _NOTHING_LOST,
            f"the environment of {tag} was deleted before its check",
        )

    def check_waiting(self, key, tag):
        """If `key` still waits for the outage that ended its latest turn, it holds nothing."""
        simulation = self.simulation
        record = reads.load_key(simulation.cluster.db, Load(key), 0).record
        phase, core = record.current_phase, simulation.cluster.processes.get("core")
        if not (core and phase and phase.retry_at) or simulation.has_disk_or_clock_fault:
            return
        tree = self.turns_by_tag[tag][-1].tree
        check_invariant(tree.exit_event, "a wait holds nothing", f"{key} waits with {tree.name}")
        if admission := core.dispatcher.machines.get(base.ADMISSION):
            has_slot = key in admission.slot_owners or key in admission.lender_by_borrower
            check_invariant(
                key in admission.admitted or not has_slot,
                "a wait holds nothing",
                f"{key} waits with a slot",
            )

    def is_complete(self, tag):
        """Whether the task's last turn was answered, and has passed any check."""
        turns = self.turns_by_tag[tag]
        if not turns or turns[-1].stop_reason != "end_turn":
            return False
        check = turns[-1].check
        return (
            check.exit_code == 0
            if check
            else not self.simulation.clients.prompt_requests[tag].verify
        )

    def check_result(self, operation, tag):
        key, turns, simulation = operation.key, self.turns_by_tag[tag], self.simulation
        request = simulation.clients.prompt_requests[tag]
        checks = [turn.check for turn in turns if turn.check]
        if operation.result == "succeeded":
            check_invariant(
                operation.attempt_count == max(len(checks), 1),
                "no guessing",
                f"{key} reports {operation.attempt_count} attempts, after {len(checks)} checks",
            )
            check_invariant(
                operation.provider == turns[-1].tree.provider,
                "no guessing",
                f"{key} reports the provider {operation.provider}",
            )
        elif operation.error and operation.error.code == ErrorCode.VERIFY_FAILED:
            is_not_run = "could not be run" in operation.error.message
            check_invariant(
                is_not_run or len(checks) == (request.attempts or 1),
                _NOTHING_LOST,
                f"{key} failed after only {len(checks)} attempts",
            )

    def check_usage(self, operation, tag):
        turns, simulation = self.turns_by_tag[tag], self.simulation
        if any(turn.tree.exit_event.proof != "empty" for turn in turns) or simulation.has_rebooted:
            return
        expected = sum(turn.token_count for turn in turns)
        query = "SELECT total(output_tokens) FROM spending WHERE key = ?"
        [(stored,)] = simulation.cluster.db.execute(query, (operation.key,))
        check_invariant(
            operation.usage.output_tokens == stored == expected,
            "usage adds up",
            f"{operation.key} used {expected} tokens, stored {stored}, reports {operation.usage}",
        )
