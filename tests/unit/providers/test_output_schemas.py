"""Which schemas go through an agent's structured output."""

import json

import pytest

from corral.actors.providers import ADAPTERS
from corral.actors.providers.events import NewAnswer, TextChunk, TurnEnded
from tests.unit.providers.replay import start_prompted_player


def build_object(**properties):
    keywords = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **keywords}


def build_nested(depth):
    return build_object(a=build_nested(depth - 1)) if depth else {"type": "string"}


STRING = {"type": "string"}
BOTH = {"claude", "codex"}


@pytest.mark.parametrize(
    ("schema", "expected_kinds"),
    [
        (build_object(a=STRING, b={"type": "array", "items": build_object(c=STRING)}), BOTH),
        (build_object(a={"anyOf": [STRING, {"type": "null"}]}), BOTH),
        (build_object(a={"$ref": "#/$defs/s"}) | {"$defs": {"s": STRING}}, BOTH),
        (build_object(a=STRING) | {"$schema": "http://json-schema.org/draft-07/schema#"}, BOTH),
        (build_object(pattern=STRING), BOTH),
        (build_nested(9), BOTH),
        ({"type": "object"}, {"claude"}),
        (build_object(a=STRING) | {"required": []}, {"claude"}),
        (build_object(a={"type": "object", "properties": {}}), {"claude"}),
        (build_object(a={"enum": ["x"]}), {"claude"}),
        (build_object(a={"type": "array"}), {"claude"}),
        (build_object(a=STRING | {"default": "x"}), {"claude"}),
        (build_object(a={"type": "integer", "enum": list(range(1001))}), {"claude"}),
        (build_object(**{"a b": STRING}), {"codex"}),
        ({"type": "array", "items": STRING}, set()),
        (True, set()),
        (build_object(a=True), set()),
        (build_object(a=STRING) | {"anyOf": [{"required": ["a"]}]}, set()),
        (build_object(a=STRING | {"format": "unknown"}), set()),
        (build_object(a={"$ref": "#/properties/b"}, b=STRING), set()),
        (build_object(a={"type": "number", "minimum": 0, "exclusiveMinimum": True}), set()),
        (build_object(a=STRING | {"description": "x" * 20_000}), set()),
        (build_nested(10), set()),
    ],
)
def test_only_supported_schemas_are_native(schema, expected_kinds):
    text = json.dumps(schema)
    kinds = {kind for kind, adapter in ADAPTERS.items() if adapter.can_enforce_schema(text)}
    assert kinds == expected_kinds


@pytest.mark.parametrize(
    ("result", "expected_answer"),
    [
        ({"subtype": "success", "structured_output": {}}, "{}"),
        ({"subtype": "error_max_structured_output_retries", "is_error": True}, '{"a":1}'),
    ],
)
def test_claude_answers_with_structured_output_or_its_last_attempt(result, expected_answer):
    player = start_prompted_player("claude", schema=json.dumps(build_object(a=STRING)))
    call = {"type": "tool_use", "id": "1", "name": "StructuredOutput", "input": {"a": 1}}
    player.play({"type": "assistant", "message": {"id": "m", "content": [call]}})
    events = player.play({"type": "result", "user_message_uuids": ["first"], **result})
    assert events == [NewAnswer(), TextChunk("text", expected_answer), TurnEnded()]
