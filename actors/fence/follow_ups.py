"""The further turns of a phase: after a failed check, after an outage, and by a fallback agent.

Each has the phase's number and the next turn index, and is committed before it is sent.
"""

from typing import Any

from msgspec.structs import replace

from corral.actors.fence import outages
from corral.actors.fence.idempotency import list_claims
from corral.actors.fence.phases import PhaseUpdate
from corral.protocol.api.requests import Merge, Run, SendPrompt, TurnRequest
from corral.protocol.api.results import Usage
from corral.protocol.messages.journal import AddAgent, AnyChange, DropClaim, DropTitle, RemoveAgent
from corral.protocol.storage.digests import compute_digest
from corral.protocol.storage.records import Completion, Conversation, Phase, add_resources

MAX_HANDOVER_CHARS = 8000  # of the previous agent's answer
MAX_QUOTE_CHARS = 300  # of a prompt that the agent has already

# Some agents record the end of their retries as an interrupt by the user.
CONTINUE_PROMPT = (
    "An outage of the model provider, not the user, interrupted your work. The outage is "
    "over. Do not repeat completed actions, and continue with the request that it interrupted."
)
_HANDOVER = (
    "Another agent began this task in this directory, until an outage of its provider stopped it. "
    "First inspect the working tree and the recent commits. Keep the work that is done, do not "
    "repeat completed actions, and finish the task."
)


def needs_follow_up(phase: Phase, completion: Completion) -> bool:
    """An outage always needs one, even if only a repeat of the key will send it."""
    if completion.result != "failed" or not isinstance(phase.request, TurnRequest):
        return False
    return bool(completion.outage or (completion.feedback and _has_next_attempt(phase)))


def will_follow_up(phase: Phase, completion: Completion) -> bool:
    """Whether the operation may stay pending after a turn with `completion`."""
    is_final_outage = completion.outage and not outages.can_outlast_outage(phase)
    return needs_follow_up(phase, completion) and not is_final_outage


def store_turn(phase: Phase, completion: Completion) -> Phase:
    """Add `completion` to the earlier turns of `phase`, and go to the next turn index."""
    state, total = phase.follow_up, add_earlier_turns(phase, completion)
    return replace(
        phase, follow_up=replace(state, turn_index=state.turn_index + 1, completion=total)
    )


def plan_follow_up(phase: Phase, completion: Completion) -> Phase:
    """Return `phase` with the turn that follows the one that ended in `completion`."""
    state = store_turn(phase, completion).follow_up
    if completion.outage:
        has_output = completion.usage and completion.usage.output_tokens
        state = replace(
            state,
            is_prompt_retained=state.is_prompt_retained or completion.outage.is_prompt_retained,
            outage_count=1 if has_output else state.outage_count + 1,
        )
    else:
        state = replace(
            state,
            feedback=completion.feedback,
            handover=None,
            is_prompt_retained=False,
            failed_check_count=state.failed_check_count + 1,
            outage_count=0,
        )
    return replace(phase, follow_up=state)


def get_turn_fields(phase: Phase) -> dict[str, Any]:
    """Return the fields of Turn that differ between the turns of `phase`."""
    request, state = phase.request, phase.follow_up
    if not isinstance(request, TurnRequest):
        return {"prompt": None}
    baseline = state.completion and state.completion.baseline
    fields: dict[str, Any] = {
        "index": state.turn_index,
        "baseline": baseline or (phase.correction and phase.correction.baseline),
        "has_next_attempt": _has_next_attempt(phase),
    }
    # Agents and checks wrote parts of these prompts, so nothing in them may be expanded.
    if isinstance(request, Run) and state.handover and not state.is_prompt_retained:
        prompt = "\n\n".join(filter(None, (request.prompt, state.handover, state.feedback)))
        fields.update(prompt=prompt, expand_prompt=False)
    elif text := CONTINUE_PROMPT if state.is_prompt_retained else state.feedback:
        if state.has_later_prompts and isinstance(request, Run | SendPrompt):
            quote = request.prompt[:MAX_QUOTE_CHARS]
            text += f"\n\nThis is about an earlier request than the latest. It begins: {quote!r}"
        fields.update(prompt=text, expand_prompt=False, attach=())
    if isinstance(request, Merge):
        fields.update(verify=None)  # the merge queue runs it
    return fields


def add_earlier_turns(phase: Phase, completion: Completion) -> Completion:
    """Return `completion` as the result of all turns of `phase`."""
    earlier = phase.follow_up.completion
    if earlier is None:
        return replace(completion, feedback=None)
    is_delivered, attempt_count = completion.delivered, phase.follow_up.failed_check_count + 1
    has_answer = is_delivered and (completion.text or not completion.outage)
    # If the turn after an outage could not even start, a repeat can still continue.
    is_unstarted = completion.result == "failed" and not is_delivered
    return replace(
        completion,
        text=completion.text if has_answer else earlier.text,
        exit_code=completion.exit_code if is_delivered else earlier.exit_code,
        usage=_add_usage(earlier.usage, completion.usage),
        resources=add_resources(earlier.resources, completion.resources),
        delivered=is_delivered or earlier.delivered,
        denied=earlier.denied + completion.denied,
        human_intervention=earlier.human_intervention or completion.human_intervention,
        outage=completion.outage or (earlier.outage if is_unstarted else None),
        feedback=None,
        baseline=earlier.baseline or completion.baseline,
        attempt_count=attempt_count
        if is_delivered and attempt_count > 1
        else earlier.attempt_count,
    )


def fall_back(phase: Phase) -> PhaseUpdate:
    """Give the task to a new agent of the next provider. The old one must have no process."""
    request, state, old_agent = phase.request, phase.follow_up, phase.agent
    assert isinstance(request, Run) and old_agent and not phase.left_idle
    provider, _, model = request.fallback[state.fallback_count].partition(":")
    agent = replace(
        old_agent,
        id=compute_digest([old_agent.id, provider])[:16],
        provider=provider,
        kind=phase.fallback_kinds[state.fallback_count],
        model=model or None,
        conversation=Conversation(),
        agent_arg=(),
    )
    earlier = state.completion if state.completion and state.completion.delivered else None
    state = replace(
        state,
        handover=_build_handover(earlier) if earlier else None,
        is_prompt_retained=False,
        has_later_prompts=False,
        fallback_count=state.fallback_count + 1,
        outage_count=0,
    )
    new_phase = replace(phase, agent=agent, follow_up=state)
    changes: list[AnyChange] = [
        DropTitle(old_agent.id) if earlier else RemoveAgent(old_agent.id),
        DropClaim(old_agent.id, request.key),
        AddAgent(agent),
    ]
    return new_phase, [*changes, *(claim for claim in list_claims(new_phase) if claim.agent_id)]


def can_continue(previous: Phase) -> bool:
    """If a phase delivered nothing, or only shared another key's result, a repeat starts over."""
    completion = previous.completion
    return bool(completion and completion.delivered and previous.follow_up.completion)


def continue_phase(phase: Phase, previous: Phase) -> Phase:
    """Return the repeat `phase`, with the agent and turns of `previous`, which an outage ended."""
    request = phase.request
    if isinstance(request, SendPrompt) and request.busy == "steer":
        request = replace(request, busy="queue")
    return replace(
        phase,
        request=request,
        agent=phase.agent if isinstance(request, SendPrompt) else previous.agent,
        follow_up=replace(previous.follow_up, outage_count=0, waited_s=0),
        start_commit=previous.start_commit,
        end_commit=previous.end_commit,
        notes=previous.notes,
        left_idle=previous.left_idle,  # so that a cancel before its turn ends that process
        work=previous.work,
        changeset=previous.changeset,
    )


def _has_next_attempt(phase: Phase) -> bool:
    assert isinstance(phase.request, TurnRequest)
    return phase.follow_up.failed_check_count + 1 < (phase.request.attempts or 1)


def _build_handover(earlier: Completion) -> str:
    if answer := (earlier.text or "").strip():
        return f"{_HANDOVER} Its last message was:\n\n{answer[-MAX_HANDOVER_CHARS:]}"
    return _HANDOVER


def _add_usage(first: Usage | None, second: Usage | None) -> Usage | None:
    if first is None or second is None:
        return first or second
    costs = [usage.cost_usd for usage in (first, second) if usage.cost_usd is not None]
    return Usage(
        first.input_tokens + second.input_tokens,
        first.output_tokens + second.output_tokens,
        sum(costs) if costs else None,
    )
