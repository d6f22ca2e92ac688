"""Which JSON Schemas an agent's structured output takes. The others go into the prompt.

The tests are conservative. Claude Code silently drops a schema with a keyword, format or draft
that it does not know, and OpenAI rejects a request whose schema is outside its strict subset.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from corral.actors.providers.json_values import get_field, get_list

# These keep a schema below OpenAI's limits on properties, enum values, text and nesting.
MAX_CHARS, MAX_ENUM_VALUES, MAX_DEPTH = 15_000, 1000, 10
_STRICT_KEYWORDS = frozenset(
    (
        *("type", "title", "description", "enum", "const", "anyOf", "$ref", "$defs"),
        *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    )
)
_CLAUDE_KEYWORDS = _STRICT_KEYWORDS | {"minLength", "maxLength", "default"}
_PROPERTY_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)  # for the parameters of Anthropic's tools


def parse_claude_schema(text: str | None) -> dict[str, Any] | None:
    schema = _parse_schema(text, _CLAUDE_KEYWORDS)
    names = get_field(schema, "properties") or ()
    return schema if all(map(_PROPERTY_NAME.fullmatch, names)) else None


def parse_codex_schema(text: str | None) -> dict[str, Any] | None:
    if (schema := _parse_schema(text, _STRICT_KEYWORDS)) is None:
        return None
    subschemas = list(_walk_subschemas(schema))
    enum_value_count = sum(len(get_list(subschema, "enum")) for subschema in subschemas)
    is_strict = enum_value_count <= MAX_ENUM_VALUES and all(map(_is_strict, subschemas))
    return schema if is_strict else None


def _parse_schema(text: str | None, keywords: frozenset[str]) -> dict[str, Any] | None:
    """Return the schema if it describes an object with only `keywords` and local references."""
    if text is None or len(text) > MAX_CHARS:
        return None
    try:
        schema = msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError, RecursionError:
        return None
    schema.pop("$schema", None)
    if schema.get("type") != "object" or schema.keys() & {"anyOf", "enum", "const", "$ref"}:
        return None
    references = ["#", *(f"#/$defs/{name}" for name in _get_members(schema, "$defs"))]
    is_supported = all(
        isinstance(subschema, dict)
        and subschema.keys() <= keywords
        and subschema.get("$ref", "#") in references
        and subschema.get("enum") != []
        and bool not in (type(subschema.get(f"exclusive{end}imum")) for end in ("Min", "Max"))
        for subschema in _walk_subschemas(schema)
    )
    return schema if is_supported else None


def _walk_subschemas(schema: Any, depth: int = 0) -> Iterator[Any]:
    """Yield `schema` and all that it contains, but None for one at MAX_DEPTH."""
    yield schema if depth < MAX_DEPTH else None
    if depth < MAX_DEPTH and isinstance(schema, dict):
        children = [
            *_get_members(schema, "properties").values(),
            *_get_members(schema, "$defs").values(),
            *get_list(schema, "anyOf"),
            *([schema["items"]] if "items" in schema else []),
        ]
        if not isinstance(schema.get("additionalProperties", False), bool):
            children.append(schema["additionalProperties"])
        for child in children:
            yield from _walk_subschemas(child, depth + 1)


def _is_strict(schema: dict[str, Any]) -> bool:
    if "$ref" in schema:
        return len(schema) == 1
    if "anyOf" in schema:
        return schema.keys() <= {"anyOf", "title", "description"}
    types = get_list(schema, "type") or [schema.get("type")]
    if "object" in types:
        is_closed = schema.get("additionalProperties") is False and "properties" in schema
        required = list(map(str, get_list(schema, "required")))
        return is_closed and sorted(required) == sorted(_get_members(schema, "properties"))
    return "type" in schema and ("array" not in types or "items" in schema)


def _get_members(schema: dict[str, Any], keyword: str) -> dict[str, Any]:
    members = schema.get(keyword)
    return members if isinstance(members, dict) else {}
