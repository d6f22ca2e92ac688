"""For any agent output, an adapter does not raise, grow without bound or repeat events."""

import json
import random

import msgspec
import pytest

from corral.actors.providers.events import PermissionRequested, TurnEnded, TurnStarted, UsageReport
from tests.unit.providers.replay import FRAMES_DIRECTORY, Player, load_steps, start_prompted_player

AGENTS = ["claude", "codex"]
ODD_VALUES = [
    None,
    True,
    -1,
    1.5,
    1 << 70,
    "",
    "x" * 5000,
    "\ud83d",
    [],
    [None],
    [[]],
    {},
    {"type": {}},
]
MAX_CHECKPOINT_BYTES = 100_000


def mutate_value(value, rng):
    """The value with one part, at any depth, replaced or left out."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    copy = value.copy()
    key = rng.choice(list(copy)) if isinstance(copy, dict) else rng.randrange(len(copy))
    if rng.random() < 0.15:
        del copy[key]
    else:
        copy[key] = mutate_value(copy[key], rng)
    return copy


def corrupt_steps(steps, stray_steps, rng):
    steps, rate = list(steps), rng.choice([0.05, 0.3, 0.8])
    for _ in range(rng.randrange(4)):
        steps.insert(rng.randrange(len(steps)), steps.pop(rng.randrange(len(steps))))
        steps.insert(rng.randrange(len(steps)), rng.choice(stray_steps))
    for step in steps:
        if isinstance(step, tuple) or rng.random() > rate:
            yield step
        elif rng.random() < 0.1:
            data = json.dumps(step).encode()
            yield data[: rng.randrange(len(data))] + rng.randbytes(rng.randrange(3))
        else:
            yield json.dumps(mutate_value(step, rng)).encode()


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("agent", AGENTS)
def test_corrupt_and_reordered_frames_keep_adapter_invariants(agent, seed):
    rng = random.Random(seed)
    scripts = [
        list(load_steps(agent, path.stem)) for path in sorted((FRAMES_DIRECTORY / agent).iterdir())
    ]
    stray_steps = [step for steps in scripts for step in steps]
    for original in scripts * 4:
        steps = list(corrupt_steps(original, stray_steps, rng))
        player, second_player = Player(agent), Player(agent)
        assert player.play(*steps) == second_player.play(*steps)
        player.play(
            *[
                ("encode_permission_response", permission.token, True)
                for permission in player.get_events(PermissionRequested)
            ]
        )

        assert all(isinstance(frame, dict) for frame in player.get_written_frames())
        assert all(
            min(msgspec.structs.astuple(report)[:4]) >= 0
            for report in player.get_events(UsageReport)
        )
        unprompted = sum(turn_end.unprompted for turn_end in player.get_events(TurnEnded))
        prompt_count = sum(isinstance(step, tuple) and step[0] == "encode_prompt" for step in steps)
        assert len(player.get_events(TurnEnded)) - unprompted <= prompt_count
        assert len(player.get_events(TurnStarted)) - unprompted in (0, 1)


@pytest.mark.parametrize("agent", AGENTS)
def test_checkpoint_size_is_bounded_for_many_distinct_ids(agent):
    player = start_prompted_player(agent)
    for number in range(600):
        name = f"{number:<500}"
        params = {"threadId": name if number % 2 else "t", "turnId": "t"}
        player.play(
            {"type": "assistant", "message": {"id": name}},
            {"type": "user", "tool_use_result": {"task": {"id": name, "subject": name}}},
            {"method": "turn/started", "params": params | {"turn": {"id": "t"}}},
            {"method": "item/started", "params": params | {"item": {"type": "sleep", "id": name}}},
            {"method": "thread/tokenUsage/updated", "params": params},
            {"method": "item/permissions/requestApproval", "id": number, "params": params},
        )
    assert len(player.checkpoint) < MAX_CHECKPOINT_BYTES
