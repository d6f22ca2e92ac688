"""Which schemas are refused, and how an answer is parsed and validated."""

import json

import pytest

from corral.protocol.api.errors import CorralError
from corral.protocol.api.json_schema import check_schema, find_violations, parse_answer

DRAFT_7 = "http://json-schema.org/draft-07/schema#"


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"properties": {"a": {"type": "text"}}}, "at $.properties.a.type"),
        ({"pattern": "("}, "at $.pattern"),
        ({"$schema": 7}, "$schema"),
        ([], "at $: "),
        ({"items": {"$ref": "#/$defs/missing"}}, "'#/$defs/missing' names no schema"),
        ({"items": {"$ref": "#/title"}, "title": "a"}, "'#/title' names no schema"),
        ({"items": {"$ref": "other.json"}}, "no URL or file is read"),
        ({"items": {"$ref": "#/minimum/a"}, "minimum": 1}, "names no schema"),
        ({"items": {"$ref": "#/other"}, "other": {"$ref": "a.json"}}, "no URL or file is read"),
        ({"items": {"$ref": "#/other"}, "other": {"type": "text"}}, "'text' is not valid"),
        ({"$ref": "#"}, "cycle"),
        (json.loads('{"not":' * 100 + "{}" + "}" * 100), "levels deep"),
    ],
)
def test_bad_schema_is_refused_with_its_location(schema, expected):
    with pytest.raises(CorralError) as raised:
        check_schema(json.dumps(schema))
    assert expected in raised.value.message


def test_reference_to_an_existing_file_is_not_read(tmp_path):
    (path := tmp_path / "other.json").write_text("{}")
    schema = json.dumps({"$ref": path.as_uri()})
    with pytest.raises(CorralError, match="no URL or file is read"):
        check_schema(schema)
    with pytest.raises(Exception, match="Unresolvable"):
        find_violations(schema, 1)


@pytest.mark.parametrize(
    "schema",
    [
        {"items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"type": "integer"}}},
        {"$id": "urn:list", "type": ["array", "integer"], "items": {"$ref": "#"}},
        {"items": {"type": "integer"}, "properties": {"$ref": {"const": {"$ref": "text"}}}},
        {"$schema": DRAFT_7, "items": [True, {"$ref": "#/definitions/a"}]}
        | {"definitions": {"a": {"type": "integer"}}},
    ],
)
def test_local_references_are_followed(schema):
    check_schema(json.dumps(schema))
    (violation,) = find_violations(json.dumps(schema), [1, "two"])
    assert violation.startswith("at $[1]: 'two' is not of type")


def test_violations_are_bounded_and_keep_their_reason():
    violations = find_violations('{"items":{"type":"integer"}}', ["a" * 9999] * 99)
    assert len(violations) == 10 and len(violations[0]) < 500
    assert violations[0].endswith("is not of type 'integer'")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" null\n", None),
        ('\ufeff"text"', "text"),
        ("```json\r\n[1]\r\n```\r\n", [1]),
        ('Here it is:\n```\n{"a": "```"}\n```\nDone.', {"a": "```"}),
    ],
)
def test_answer_is_parsed(text, expected):
    assert parse_answer(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "",
        "NaN",
        "[1] [2]",
        "It is [1]",
        "```\n1\n```\n```\n2\n```",
        pytest.param("[" * 99999, id="deep"),
    ],
)
def test_ambiguous_or_malformed_answer_is_refused(text):
    with pytest.raises(ValueError):
        parse_answer(text)
