"""The manifest of today's formats. As a program (scripts/formats), it rewrites the manifest.

A manifest is a schema (see schema.py) with two more sections, `versions` and `layouts`. In the
file, each field is one line of the form `"name": "TYPE = DEFAULT"`.
"""

import ast
import json
import sys

from tests.integration.formats import stored_types
from tests.integration.formats.release import CHECKOUT, MANIFEST_PATH
from tests.integration.formats.schema import build_schema, find_incompatibilities

INCOMPATIBLE_CHANGE_HELP = """\
These changes break stored data or running peers, and the format's version has not increased.
Either keep the encoding: after a rename, declare the old name with `field(name=...)` or `tag=...`.
Or increase the version (`get_versions` in stored_types.py shows where it is defined), keep the
previous version readable, and run scripts/formats."""


def build_manifest():
    types = stored_types.get_stored_types() | stored_types.get_wire_types()
    sections = {"versions": stored_types.get_versions(), "layouts": stored_types.get_layouts()}
    return sections | build_schema(types)


def find_differences(old, new, family):
    """List what `new` has changed or removed in the formats that share the version `family`."""
    errors = []
    old_layout, new_layout = (manifest["layouts"].get(family, []) for manifest in (old, new))
    if old_layout != new_layout:
        changed_items = sorted(set(old_layout) ^ set(new_layout))
        errors.append(f"{family}: the layout differs in {changed_items or new_layout}")
    for name in old["formats"]:
        if stored_types.get_family(name) != family:
            continue
        if name in new["formats"]:
            errors += find_incompatibilities(old, new, name)
        else:
            errors.append(f"{name}: the format is missing")
    return errors


def find_unversioned_changes(old, new):
    return [
        f"{error} (version {version})"
        for family, version in old["versions"].items()
        if new["versions"].get(family, 0) <= version
        for error in find_differences(old, new, family)
    ]


def is_equivalent(old, new):
    """Class names are only labels, so renaming a class does not outdate the manifest."""
    return old["versions"] == new["versions"] and not (
        find_unversioned_changes(old, new) or find_unversioned_changes(new, old)
    )


def format_type(alternatives):
    def format_alternative(kind, *parameters):
        if kind == "literal":
            return repr(parameters[0])
        if kind == "struct":
            return parameters[0]
        return f"{kind}[{', '.join(map(format_type, parameters))}]" if parameters else kind

    return " | ".join(format_alternative(*alternative) for alternative in alternatives)


def parse_type(text, struct_names):
    def parse_node(node):
        match node:
            case ast.BinOp(left, _, right):
                return parse_node(left) + parse_node(right)
            case ast.Subscript(ast.Name(kind), ast.Tuple(parameters)):
                return [[kind, *map(parse_node, parameters)]]
            case ast.Subscript(ast.Name(kind), parameter):
                return [[kind, parse_node(parameter)]]
            case ast.Name(name):
                return [["struct", name] if name in struct_names else [name]]
        return [["literal", ast.literal_eval(node)]]

    return parse_node(ast.parse(text, mode="eval").body)


def format_manifest(manifest):
    def format_struct(struct):
        entries = {"@order": json.dumps(struct["order"])} if "order" in struct else {}
        if "tag" in struct:
            entries["@tag"] = "{} = {!r}".format(*struct["tag"])
        for name, field in struct["fields"].items():
            default = f" = {field['default']!r}" if "default" in field else ""
            entries[name] = format_type(field["type"]) + default
        return entries

    formats = {
        name: sorted(format_type([alternative]) for alternative in alternatives)
        for name, alternatives in manifest["formats"].items()
    }
    structs = {name: format_struct(struct) for name, struct in manifest["structs"].items()}
    document = manifest | {"formats": formats, "structs": structs}
    sorted_document = {name: dict(sorted(section.items())) for name, section in document.items()}
    return json.dumps(sorted_document, indent=1) + "\n"


def parse_manifest(text):
    document = json.loads(text)
    struct_names = document["structs"].keys()

    def parse_struct(entries):
        struct = {"fields": {}}
        for name, entry in entries.items():
            declaration, _, value = entry.partition(" = ")
            if name == "@tag":
                struct["tag"] = [declaration, ast.literal_eval(value)]
            elif name == "@order":
                struct["order"] = json.loads(entry)
            else:
                default = {"default": ast.literal_eval(value)} if value else {}
                struct["fields"][name] = {"type": parse_type(declaration, struct_names), **default}
        return struct

    formats = {
        name: [parse_type(member, struct_names)[0] for member in members]
        for name, members in document["formats"].items()
    }
    structs = {name: parse_struct(entries) for name, entries in document["structs"].items()}
    return document | {"formats": formats, "structs": structs}


def rewrite_manifest(path, manifest):
    if path.exists() and (
        errors := find_unversioned_changes(parse_manifest(path.read_text()), manifest)
    ):
        sys.exit("\n".join([*errors, INCOMPATIBLE_CHANGE_HELP, f"{path} was not changed."]))
    path.write_text(format_manifest(manifest))


if __name__ == "__main__":
    rewrite_manifest(CHECKOUT / MANIFEST_PATH, build_manifest())
