"""No format changes incompatibly without a new version, and the manifest lists today's formats."""

from typing import Literal

import pytest
from msgspec import Struct, defstruct, field

from tests.integration.formats import manifest, stored_types
from tests.integration.formats.release import CHECKOUT, MANIFEST_PATH
from tests.integration.formats.schema import build_schema


@pytest.fixture(scope="module")
def committed():
    return manifest.parse_manifest((CHECKOUT / MANIFEST_PATH).read_text())


@pytest.fixture(scope="module")
def current():
    return manifest.build_manifest()


def test_incompatible_change_has_new_version(committed, current):
    if errors := manifest.find_unversioned_changes(committed, current):
        pytest.fail("\n".join([*errors, manifest.INCOMPATIBLE_CHANGE_HELP]), pytrace=False)


def test_manifest_is_current(committed, current):
    if not manifest.is_equivalent(committed, current):
        message = f"{MANIFEST_PATH} is outdated. Run scripts/formats, and review and commit it."
        pytest.fail(message, pytrace=False)


def test_every_format_has_version(current):
    families = {*map(stored_types.get_family, current["formats"]), *current["layouts"]}
    assert families == current["versions"].keys()


def test_manifest_text_keeps_every_definition(current):
    parsed = manifest.parse_manifest(manifest.format_manifest(current))
    assert parsed["structs"] == current["structs"]
    assert manifest.is_equivalent(parsed, current)


class Limits(Struct, frozen=True):
    timeout: int = 0


def build_task_manifest(
    name="Task",
    tag="task",
    attribute="stage",
    encoded_name="stage",
    values=("open", "done"),
    default="open",
    timeout=0,
    added_fields=(),
    layout=("tasks.id TEXT",),
    format_name="tasks.record",
    version=1,
):
    fields = [
        (attribute, Literal[values], field(default=default, name=encoded_name)),
        ("limits", Limits, Limits(timeout)),
        *added_fields,
    ]
    sections = {"versions": {"tasks": version}, "layouts": {"tasks": list(layout)}}
    return sections | build_schema({format_name: defstruct(name, fields, tag=tag)})


@pytest.fixture
def path(tmp_path):
    manifest.rewrite_manifest(tmp_path / "formats.json", build_task_manifest())
    return tmp_path / "formats.json"


@pytest.mark.parametrize(
    ("change", "expected_error"),
    [
        ({"tag": "job"}, "'task'] is no longer accepted"),
        ({"encoded_name": "step"}, "stage: the field is missing"),
        ({"values": ("open", "over")}, "'done'] is no longer accepted"),
        ({"default": "done"}, "stage: the default is no longer 'open'"),
        ({"timeout": 5}, "limits: the default is no longer"),
        ({"layout": ["tasks.key TEXT"]}, "the layout differs"),
        ({"format_name": "tasks.row"}, "tasks.record: the format is missing"),
    ],
)
def test_rewrite_refuses_incompatible_change_until_version_increases(path, change, expected_error):
    original_text = path.read_text()
    with pytest.raises(SystemExit, match=expected_error):
        manifest.rewrite_manifest(path, build_task_manifest(**change))
    assert path.read_text() == original_text

    versioned = build_task_manifest(**change, version=2)
    manifest.rewrite_manifest(path, versioned)
    assert manifest.parse_manifest(path.read_text()) == versioned


@pytest.mark.parametrize(
    "change", [{"values": ("open", "done", "new")}, {"added_fields": [("added", int, 0)]}]
)
def test_addition_outdates_manifest_and_needs_no_version(path, change):
    changed = build_task_manifest(**change)
    assert not manifest.is_equivalent(manifest.parse_manifest(path.read_text()), changed)
    manifest.rewrite_manifest(path, changed)
    assert manifest.parse_manifest(path.read_text()) == changed


def test_python_rename_keeps_manifest_current(path):
    renamed = build_task_manifest(name="Job", attribute="step")
    assert manifest.is_equivalent(manifest.parse_manifest(path.read_text()), renamed)
