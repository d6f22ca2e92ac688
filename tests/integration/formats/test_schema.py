"""Every encoded name of the release still exists, also those that no fixture happens to use."""

import json
from typing import Literal

import pytest
from msgspec import Struct, defstruct, field

from tests.integration.formats.release import FIXTURES
from tests.integration.formats.schema import build_schema, find_incompatibilities
from tests.integration.formats.stored_types import get_stored_types, get_wire_types

RELEASED_SCHEMA = json.loads((FIXTURES / "schema.json").read_bytes())
# Changed defaults that are right for stored data too.
INTENDED_CHANGES = (
    # None is still 30 minutes for an agent, and no limit for a plain command.
    "limits.stall_timeout: the default is no longer 1800",
)


@pytest.fixture(scope="module")
def current_schema():
    return build_schema(get_stored_types() | get_wire_types())


@pytest.mark.parametrize("format_name", RELEASED_SCHEMA["formats"])
def test_current_types_accept_the_released_schema(current_schema, format_name):
    errors = find_incompatibilities(RELEASED_SCHEMA, current_schema, format_name)
    errors = [error for error in errors if not error.endswith(INTENDED_CHANGES)]
    assert not errors, "\n".join(errors)


class Task(Struct, tag=True):
    stage: Literal["open", "done"] = "open"


STAGE = ("stage", Literal["open", "done"], "open")


@pytest.mark.parametrize(
    ("name", "fields", "expected_error"),
    [
        ("Task", [("stage", Literal["open", "done", "new"], "open"), ("added", int, 0)], None),
        ("Task", [("step", STAGE[1], field(default="open", name="stage"))], None),
        ("Renamed", [STAGE], "'Task'] is no longer accepted"),
        ("Task", [("step", *STAGE[1:])], "stage: the field is missing"),
        ("Task", [("stage", Literal["open", "over"], "open")], "'done'] is no longer accepted"),
        ("Task", [("stage", STAGE[1], "done")], "the default is no longer 'open'"),
        ("Task", [("added", int), STAGE], "added: the new field has no default"),
    ],
)
def test_comparison_allows_only_additions(name, fields, expected_error):
    old, new = (
        build_schema({"tasks": dict[str, tuple[task_type | None, ...]]})
        for task_type in (Task, defstruct(name, fields, tag=True))
    )
    errors = find_incompatibilities(old, new, "tasks")
    assert [expected_error in error for error in errors] == ([True] if expected_error else [])
