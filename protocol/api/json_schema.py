"""The JSON Schema of `--schema`, and the answers that must fit it."""

import itertools
import re
from collections import deque
from contextlib import suppress
from typing import Any

import msgspec
lazy from jsonschema import exceptions, validators
lazy from jsonschema_specifications import REGISTRY as METASCHEMAS
lazy from referencing.exceptions import Unresolvable
lazy from referencing.jsonschema import specification_with

from corral.protocol.api.codec import MAX_DEPTH, is_shallow
from corral.protocol.api.errors import CorralError, ErrorCode

MAX_VIOLATIONS = 10
MAX_REASON_CHARS = 400
_CODE_FENCE = r"(?m)^[ \t]*```+[\w+-]*[ \t\r]*$"


def check_schema(schema: str) -> None:
    """Raise CorralError, with the location of the fault, unless `schema` can validate answers."""
    try:
        document = _decode_json(schema)
        _get_validator_type(document).check_schema(document)
        if isinstance(document, dict):
            _check_references(document)
        find_violations(schema, None)  # this recurses without end in a cycle of references
    except exceptions.SchemaError as error:
        cause = _describe_error(error)
    except RecursionError:
        cause = "its `$ref`s form a cycle, or it is nested too deeply"
    except (ValueError, AttributeError, exceptions.UnknownType) as error:  # draft 3 checks less
        cause = str(error)[:MAX_REASON_CHARS]
    else:
        return
    raise CorralError(ErrorCode.INVALID_REQUEST, f"`schema` is not a usable JSON Schema: {cause}.")


def parse_answer(text: str) -> Any:
    """Return the JSON value that is all of `text`, or its only fenced block. Raise ValueError."""
    parts = re.split(_CODE_FENCE, text.removeprefix("\ufeff"), maxsplit=3)
    return _decode_json(parts[1] if len(parts) == 3 else text.removeprefix("\ufeff"))


def find_violations(schema: str, value: Any) -> list[str]:
    """Return the path and reason of each. A pattern in `schema` can make this take any time."""
    document = _decode_json(schema)
    # This registry retrieves nothing, whereas the default one fetches URLs.
    errors = _get_validator_type(document)(document, registry=METASCHEMAS).iter_errors(value)
    return [
        _describe_error(exceptions.best_match([error]))
        for error in itertools.islice(errors, MAX_VIOLATIONS)
    ]


def _decode_json(text: str) -> Any:
    try:
        if is_shallow([value := msgspec.json.decode(text)]):
            return value
    except RecursionError:
        pass
    raise ValueError(f"JSON is nested {MAX_DEPTH} or more levels deep")


def _get_validator_type(document: Any) -> Any:
    if isinstance(document, dict) and isinstance(document.get("$schema"), str):
        return validators.validator_for(document, default=validators.Draft202012Validator)
    return validators.Draft202012Validator


def _check_references(document: Any) -> None:
    """A `$ref` may also lead outside the standard keywords, where no metaschema has looked."""
    validator_type = _get_validator_type(document)
    specification = specification_with(validator_type.ID_OF(validator_type.META_SCHEMA))
    root = specification.create_resource(document)
    queue, visited_ids = deque([(root, METASCHEMAS.resolver_with_root(root), False)]), set()
    while queue:
        resource, resolver, needs_check = queue.popleft()
        if id(contents := resource.contents) in visited_ids:
            continue
        visited_ids.add(id(contents))
        if needs_check:
            validator_type.check_schema(contents)
        for child in resource.subresources():
            if isinstance(child.contents, dict):
                queue.appendleft((child, resolver.in_subresource(child), False))
        for keyword in {"$ref", "$dynamicRef"}.intersection(contents):
            target = _resolve_reference(resolver, contents[keyword])
            if isinstance(target.contents, dict):
                queue.append(
                    (specification.create_resource(target.contents), target.resolver, True)
                )


def _resolve_reference(resolver: Any, reference: Any) -> Any:
    with suppress(Unresolvable, ValueError, TypeError, AttributeError):
        if isinstance((target := resolver.lookup(reference)).contents, dict | bool):
            return target
    raise ValueError(
        f"the `$ref` {reference!r} names no schema within it, and no URL or file is read. "
        "Put its target in `$defs`"
    )


def _describe_error(error: exceptions.ValidationError | exceptions.SchemaError) -> str:
    description, half = f"at {error.json_path}: {error.message}", MAX_REASON_CHARS // 2
    if len(description) > MAX_REASON_CHARS:  # the middle is the offending value
        return f"{description[:half]} ... {description[-half:]}"
    return description
