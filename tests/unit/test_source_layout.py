"""Rules about the source as a whole, which no linter checks."""

import ast
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import msgspec
import pytest

import corral

PACKAGE_DIRECTORY = Path(corral.__file__).parent
SOURCE_PATHS = sorted(PACKAGE_DIRECTORY.rglob("*.py", recurse_symlinks=True))


def get_layer(path):
    top_name = path.relative_to(PACKAGE_DIRECTORY).parts[0]
    return top_name if top_name in ("protocol", "actors") else "interfaces"


def list_class_definitions(layer):
    return [
        (path, node)
        for path in SOURCE_PATHS
        if get_layer(path) == layer
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ClassDef)
    ]


@pytest.mark.parametrize("layer", ["protocol", "actors", "interfaces"])
def test_class_names_are_unique_within_layer(layer):
    paths_by_name = defaultdict(list)
    for path, node in list_class_definitions(layer):
        paths_by_name[node.name.lstrip("_")].append(str(path.relative_to(PACKAGE_DIRECTORY)))
    assert {name: paths for name, paths in paths_by_name.items() if len(paths) > 1} == {}


@pytest.mark.parametrize("layer", ["protocol", "actors"])
def test_every_tagged_struct_declares_its_tag(layer):
    """An inherited or automatic tag would change when a class is renamed or added."""
    undeclared_names = []
    for path, node in list_class_definitions(layer):
        module_parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
        if not node.bases or module_parts[-1] == "__main__":
            continue
        class_type = getattr(import_module(".".join(module_parts)), node.name)
        if issubclass(class_type, msgspec.Struct) and class_type.__struct_config__.tag:
            tags = [ast.unparse(keyword.value) for keyword in node.keywords if keyword.arg == "tag"]
            if tags != [repr(class_type.__struct_config__.tag)]:
                undeclared_names.append(node.name)
    assert undeclared_names == []
