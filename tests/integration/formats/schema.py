"""The encoded names of msgspec types, and the check that one schema can read another's data.

A schema has `formats`, the type of each format, and `structs`, the definitions that those refer to.
A type is a list of alternatives, each a list that begins with its kind. Structs are compared by
their position and tag, never by class name, so classes and attributes may be renamed.
"""

import json

import msgspec
from msgspec import inspect


def build_schema(stored_types):
    structs, labels = {}, {}

    def describe_struct(info):
        if info.cls not in labels:
            name = info.cls.__name__
            while name in structs:
                name += "_"
            labels[info.cls] = name
            structs[name] = definition = {}
            if getattr(info, "tag", None) is not None:
                definition["tag"] = [info.tag_field, info.tag]
            if getattr(info, "array_like", False):
                definition["order"] = [field.encode_name for field in info.fields]
            definition["fields"] = {
                field.encode_name: {"type": describe_type(field.type), **describe_default(field)}
                for field in info.fields
            }
        return labels[info.cls]

    def describe_type(info):
        match info:
            case inspect.Metadata():
                return describe_type(info.type)
            case inspect.UnionType():
                return [
                    alternative for member in info.types for alternative in describe_type(member)
                ]
            case inspect.LiteralType():
                return [["literal", value] for value in info.values]
            case inspect.EnumType():
                return [["literal", member.value] for member in info.cls]
            case inspect.StructType() | inspect.DataclassType():
                return [["struct", describe_struct(info)]]
            case inspect.CollectionType():
                return [["array", describe_type(info.item_type)]]
            case inspect.TupleType():
                return [["tuple", *map(describe_type, info.item_types)]]
            case inspect.DictType():
                return [["map", describe_type(info.key_type), describe_type(info.value_type)]]
        return [[type(info).__name__.removesuffix("Type").lower()]]

    formats = {}
    for name, stored_type in stored_types.items():
        members = stored_type if isinstance(stored_type, list) else [stored_type]
        formats[name] = describe_type(inspect.UnionType(inspect.multi_type_info(members)))
    return {"formats": formats, "structs": structs}


def describe_default(field):
    """An omitted field takes its default, so a changed default changes what stored data means."""
    if field.required:
        return {}
    if field.default_factory is not msgspec.NODEFAULT:
        is_empty = field.default_factory in (list, dict, set)
        return {"default": "empty" if is_empty else "computed"}
    if isinstance(field.default, msgspec.Struct):
        # The defaults of its own fields are compared with its type, so only overrides count here.
        overrides = {
            member.encode_name: value
            for member in msgspec.structs.fields(field.default)
            if (value := getattr(field.default, member.name)) != member.default
            and member.default_factory is msgspec.NODEFAULT
        }
        return {"default": json.loads(msgspec.json.encode(overrides))}
    return {"default": json.loads(msgspec.json.encode(field.default))}


def has_same_default(old_field, new_field):
    old_default, new_default = old_field["default"], new_field.get("default", ...)
    # The schema of 410e231 has "struct" instead of a Struct's overrides.
    return old_default == new_default or (old_default == "struct" and type(new_default) is dict)


def find_incompatibilities(old_schema, new_schema, format_name):
    """List what `new_schema` would lose or reject in data that was written with `old_schema`."""

    def compare_types(old_type, new_type, path):
        errors = []
        for old in old_type:
            candidates = [
                new for new in new_type if get_key(old_schema, old) == get_key(new_schema, new)
            ]
            if candidates:
                errors += min((compare_alternatives(old, new, path) for new in candidates), key=len)
            elif ["any"] not in new_type and not (old[0] == "literal" and ["str"] in new_type):
                errors.append(f"{path}: {get_key(old_schema, old)} is no longer accepted")
        return errors

    def compare_alternatives(old, new, path):
        if old[0] == "struct":
            return compare_structs(
                old_schema["structs"][old[1]], new_schema["structs"][new[1]], path
            )
        if old[0] == "literal":
            return []
        pairs = zip(old[1:], new[1:], strict=True)
        return [error for pair in pairs for error in compare_types(*pair, f"{path}[]")]

    def compare_structs(old, new, path):
        path += f"<{old['tag'][1]}>" if "tag" in old else ""
        errors = [
            f"{path}.{name}: the new field has no default"
            for name, field in new["fields"].items()
            if name not in old["fields"] and "default" not in field
        ]
        old_order, new_order = old.get("order", []), new.get("order", [])
        if bool(old_order) != bool(new_order) or new_order[: len(old_order)] != old_order:
            errors.append(f"{path}: the positions of the fields have changed")
        for name, old_field in old["fields"].items():
            if not (new_field := new["fields"].get(name)):
                errors.append(f"{path}.{name}: the field is missing")
                continue
            if "default" in old_field and not has_same_default(old_field, new_field):
                errors.append(f"{path}.{name}: the default is no longer {old_field['default']!r}")
            errors += compare_types(old_field["type"], new_field["type"], f"{path}.{name}")
        return errors

    old_type, new_type = (schema["formats"][format_name] for schema in (old_schema, new_schema))
    return compare_types(old_type, new_type, format_name)


def get_key(schema, alternative):
    """Return the key by which a decoder selects `alternative`."""
    match alternative:
        case ["struct", name]:
            return ["struct", *schema["structs"][name].get("tag", [])]
        case ["array" | "map" | "tuple" as kind, *parameters]:
            return [kind, len(parameters)]
    return alternative
