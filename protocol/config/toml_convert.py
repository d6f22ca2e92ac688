"""Converts a TOML table to a Struct, and rewrites msgspec's errors in TOML's terms.

A ValidationError has only a message, so its path and its cause are parsed from that.
"""

import re
from typing import Any

import msgspec
lazy from msgspec import inspect

_TOML_TYPE_NAMES = {
    "object": "a table",
    "array": "a list in [brackets]",
    "str": 'a "string"',
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
}


def convert_table[T](table: object, struct_type: type[T], table_name: str) -> T:
    """Raise a ValueError that begins with the dotted key of the invalid value."""
    try:
        return msgspec.convert(table, struct_type)
    except msgspec.ValidationError as error:
        message, _, path = str(error).partition(" - at `$")
        path = path.rstrip("`")
        key, message = (table_name + path).lstrip("."), _rewrite_error(message, struct_type, path)
        raise ValueError(f"{key}: {message}" if key else message) from None


def _rewrite_error(message: str, struct_type: type, path: str) -> str:
    if match := re.fullmatch(r"Object contains unknown field `(.*)`", message, re.DOTALL):
        names = ", ".join(field.name for field in _get_type_info(struct_type, path).fields)
        hint = '. A name with a dot in it needs "quotes"' if match[1][:1].isdigit() else ""
        return f"there is no setting `{match[1]}`. Use one of {names}{hint}"
    if message.startswith("Invalid enum value "):
        choices = ", ".join(_get_type_info(struct_type, path).values)
        return f"{message.removeprefix('Invalid enum value ')} is not one of {choices}"
    if match := re.fullmatch(r"Object missing required field (`.*`)", message):
        return f"{match[1]} is missing"
    return re.sub(r"`(\w+(?: \| \w+)*)`", _translate_type_names, message)


def _translate_type_names(match: re.Match[str]) -> str:
    names = [name for name in match[1].split(" | ") if name != "null"]
    is_type_list = set(names) <= _TOML_TYPE_NAMES.keys()
    return " or ".join(_TOML_TYPE_NAMES[name] for name in names) if is_type_list else match[0]


def _get_type_info(struct_type: type, path: str) -> Any:
    type_info: Any = inspect.type_info(struct_type)
    for name, index in re.findall(r"\.(\w+)|\[([^\]]*)\]", path):
        if name:
            type_info = next(field.type for field in type_info.fields if field.name == name)
        else:
            type_info = type_info.value_type if index == "..." else type_info.item_type
    return type_info
