import ast
from pathlib import Path
from typing import get_args

import pytest

from corral.actors.session import errors, stages
from corral.actors.session.state import ActiveTurn, Stage
from corral.protocol.storage.records import SUCCESS
from tests.unit.session.harness import make_turn


@pytest.fixture
def turn():
    instruction = make_turn()
    return ActiveTurn("key", 1, instruction.task, instruction.grace_periods)


def test_table_has_every_stage_and_trigger():
    assert set(stages.TRANSITIONS) == set(get_args(Stage))
    assert set().union(*stages.TRANSITIONS.values()) == set(get_args(stages.Trigger))


def test_transition_outside_table_raises(turn):
    stages.change_stage(turn, "prompt_sent")
    with pytest.raises(AssertionError, match="'prompted' of turn 1 does not allow 'prompt_sent'"):
        stages.change_stage(turn, "prompt_sent")


def test_failure_is_never_replaced_by_success(turn):
    stages.set_completion(turn, errors.EMPTY_TURN)
    stages.set_completion(turn, SUCCESS)
    assert turn.completion == errors.EMPTY_TURN
    with pytest.raises(AssertionError):
        stages.set_completion(turn, SUCCESS, overwrite=True)


def test_only_stages_module_assigns_stage_and_completion():
    assignments = [
        (path.name, ast.unparse(node))
        for path in Path(stages.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and node.attr in ("stage", "completion")
        and ast.unparse(node.value) not in ("request", "finished_turn")  # other types
    ]
    assert sorted(assignments) == [("stages.py", "turn.completion"), ("stages.py", "turn.stage")]
