"""The stages of a turn. Only this module writes `ActiveTurn.stage` and `ActiveTurn.completion`.

The two are independent. The stage says how far the agent has got. The completion says what the
result will be, and a cancel or a timeout can set it in any stage. The fence gets `Finished` once
the completion is set and every process that must stop has exited.
"""

from typing import Literal

from corral.actors.session.state import ActiveTurn, Stage
from corral.protocol.storage.records import Completion

Trigger = Literal[
    "prompt_sent",
    "ready_without_prompt",  # `create` needs only a process that has finished its handshake
    "turn_ended",  # the provider has reported the end of the turn
    "turn_interrupted",  # the same after an interrupt, which keeps the agent's process
    "processes_listed",
    "process_exited",
    "launch_lost",  # the process exited before it could act, so another is launched
]

TRANSITIONS: dict[Stage, dict[Trigger, Stage]] = {
    # Waiting for settings, a process or its handshake. No process holds the prompt.
    "starting": {
        "prompt_sent": "prompted",
        "ready_without_prompt": "over",
        "process_exited": "over",
        "launch_lost": "starting",
    },
    # The prompt has been sent to the keeper, and the agent may be working.
    "prompted": {
        "turn_ended": "over",
        "turn_interrupted": "counting",
        "process_exited": "over",
        "launch_lost": "starting",
    },
    # The keeper is listing the processes that the interrupted turn has left running.
    "counting": {
        "processes_listed": "over",
        "process_exited": "over",
    },
    # The agent's part has ended. A check, a process exit or a price may still be pending.
    "over": {
        "process_exited": "over",
    },
}


def change_stage(turn: ActiveTurn, trigger: Trigger) -> None:
    next_stage = TRANSITIONS[turn.stage].get(trigger)
    assert next_stage, f"Stage {turn.stage!r} of turn {turn.number} does not allow {trigger!r}."
    turn.stage = next_stage


def set_completion(turn: ActiveTurn, completion: Completion, *, overwrite: bool = False) -> None:
    """Keep the first completion. `overwrite` replaces it, but never makes it a success."""
    if turn.completion and turn.completion != completion:
        if not overwrite:
            return
        assert completion.result != "succeeded", f"Turn {turn.number} has {turn.completion}."
    turn.completion = completion
