"""config.toml: the docs match the code, and errors name their cause."""

import re
import tomllib
from pathlib import Path

import msgspec
import pytest

from corral import CorralError
from corral.protocol.config import file

ROOT = Path(__file__).parents[3]
EXAMPLE = (ROOT / "config/config.toml").read_text()
MANUAL = (ROOT / "docs/configuration.md").read_text()
NAMED_TABLES = {
    "[providers.NAME]": file.Provider,
    "[providers.NAME.mcp_servers.NAME]": file.McpServer,
    "[prices.MODEL]": file.Price,
    "[hooks.NAME]": file.Hook,
    "[[rules]]": file.Rule,
}
TABLES = NAMED_TABLES | {
    f"[{field.name}]": field.type
    for field in msgspec.structs.fields(file._RootTable)
    if isinstance(field.default, msgspec.Struct)
}


@pytest.fixture
def read_config(tmp_path):
    def read_config(content):
        path = tmp_path / "config.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return file.ConfigFile(path).read()

    return read_config


def uncomment_settings(text):
    return re.sub(r"(?m)^#(?=\S)", "", text)


def find_tables(value, path):
    if isinstance(value, list):
        return value
    if not path:
        return [value]
    children = value.values() if path[0].isupper() else [value.get(path[0], {})]
    return [table for child in children for table in find_tables(child, path[1:])]


def normalize_value(value):
    is_duration = isinstance(value, str) and value[:1].isdigit()
    return (
        file.parse_duration(value)
        if is_duration
        else msgspec.json.decode(msgspec.json.encode(value))
    )


def test_table_list_matches_root_table():
    assert {name.strip("[]").partition(".")[0] for name in TABLES} == {
        *file._RootTable.__struct_fields__
    }


@pytest.mark.parametrize("table", TABLES)
def test_manual_documents_every_key_and_default(table):
    section = MANUAL.partition(f"## `{table}`\n")[2].partition("\n## ")[0]
    rows = re.search(r"\| key \| default .*\n.*\n((?:\|.*\n)+)", section)[1].splitlines()
    documented = {
        key: normalize_value(tomllib.loads(f"x = {default.strip('` ')}")["x"])
        if default.strip()
        else None
        for keys, default in (row.split("|")[1:3] for row in rows)
        for key in re.findall(r"`(\w+)`", keys)
    }
    empty_defaults = (None, (), msgspec.NODEFAULT)
    assert documented == {
        field.name: None if field.default in empty_defaults else normalize_value(field.default)
        for field in msgspec.structs.fields(TABLES[table])
    }


@pytest.mark.parametrize("table", TABLES)
def test_example_file_contains_every_key(table):
    tables = find_tables(tomllib.loads(uncomment_settings(EXAMPLE)), table.strip("[]").split("."))
    assert {key for child in tables for key in child} == {*TABLES[table].__struct_fields__}


def test_example_file_equals_defaults_until_uncommented(read_config):
    defaults, _ = EXAMPLE.split("# --- Examples ---")
    assert read_config(EXAMPLE) == read_config(uncomment_settings(defaults)) == read_config("")
    provider = read_config(uncomment_settings(EXAMPLE)).providers["mine"]
    assert [server.transport for server in provider.mcp_servers.values()] == ["stdio", "http"]


def test_manual_examples_are_valid(read_config):
    examples = re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)
    assert examples
    for example in examples:
        assert read_config(example) != read_config("")


def test_bom_and_crlf_are_accepted_and_utf16_is_rejected(read_config):
    text = uncomment_settings(EXAMPLE) + '\n\n[hooks."é"]\ncommand = """\necho a\necho b"""\n'
    assert read_config(text.replace("\n", "\r\n").encode("utf-8-sig")) == read_config(text)
    with pytest.raises(CorralError, match="UTF-8"):
        read_config(text.encode("utf-16"))


def test_tilde_is_expanded_in_program_path_only(read_config, monkeypatch):
    monkeypatch.setenv("HOME", "/users/me")
    config = read_config('providers.a.command = ["~/agent", "~/x"]\nhooks.a.command = ["~/hook"]')
    assert config.providers["a"].command == ("/users/me/agent", "~/x")
    assert config.hooks["a"].argv == ("/users/me/hook",)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[provider.a]", "there is no setting `provider`. Use one of providers, prices"),
        ("[[rules]]\nanswer = 'deny'\ntools = 'x'", "rules[0]: there is no setting `tools`"),
        ("[rules]", "rules: Expected a list in [brackets], got a table"),
        ("[[rules]]\nanswer = 'no'", "rules[0].answer: 'no' is not one of allow, ask, deny"),
        ("[prices.gpt-5.5]", 'A name with a dot in it needs "quotes"'),
        ("[prices.m]\ninput = 1", "prices.m: `output` is missing"),
        ("providers.a.command = 'x --acp'", 'Expected a list in [brackets], got a "string"'),
        ("providers.claude.kind = 'ACP'", "'ACP' is not one of acp, claude"),
        ("providers.claude.mode = 'plan'", 'providers.claude.mode: only the kind "acp"'),
        ("providers.demo.mcp_servers.a.uri = 'x'", "Use one of command, env, url"),
        ("hooks.a = {command = 'x', on = ['done']}", "'done' is not one of needs_input, "),
        ("hooks.a = {command = 'x', timeout = 'soon'}", "hooks.a: timeout: 'soon' is not a"),
        ("hooks.a = {command = 'x', timeout = 0}", "`timeout` must be more than 0"),
        ("hooks.a.command = []", "hooks.a: `command` is empty"),
    ],
)
def test_invalid_config_error_names_key_and_cause(read_config, text, expected_message):
    with pytest.raises(CorralError, match=re.escape(expected_message)):
        read_config(text)
