"""Hosts and sizes as people write them, [sandbox], and the identity and features of requests."""

import random

import pytest

from corral.actors.hub.host_links import find_incompatibility
from corral.client import builders
from corral.protocol.api.host_syntax import parse_host_pattern
from corral.protocol.api.request_table import get_required_features
from corral.protocol.api.requests import Grant, Join, Run, SendPrompt
from corral.protocol.api.validation import validate_options
from corral.protocol.config.file import ConfigFile
from corral.protocol.hub.wire import LINK_FEATURES
from corral.protocol.storage.digests import compute_fingerprint, compute_text_digest
from corral.protocol.storage.records import AgentRecord, Sandbox
from tests.support.driver import expect_error

AGENT = AgentRecord("a1", "demo", "acp", "w1", "/", "allow", 0)


def build_run(**options):
    return builders.build_run("hi", "demo", {"key": "k", "cwd": "/", **options}, None)


def get_fingerprint(request, **options):
    return compute_fingerprint(request, compute_text_digest(request), AGENT, **options)


@pytest.mark.parametrize(
    ("text", "expected_pattern"),
    [
        (" Packages.Example. ", "packages.example"),
        ("HTTPS://packages.example/", "packages.example"),
        ("http://packages.example:08080", "packages.example:8080"),
        ("*.Cache.example:443", "*.cache.example:443"),
        ("bücher.example", "xn--bcher-kva.example"),
        ("192.0.2.1", "192.0.2.1"),
        ("2001:DB8:0::1", "[2001:db8::1]"),
        ("[::1]:80", "[::1]:80"),
        ("LOCALHOST:5432", "localhost:5432"),
    ],
)
def test_host_is_normalized(text, expected_pattern):
    assert build_run(allow_host=text).allow_host == (expected_pattern,)


@pytest.mark.parametrize(
    "text",
    [
        *("", "*", "*.", "*example.com", "a.*.example", ".example", "a..example", "a b", "a\nb"),
        *("a.example,b.example", "a.example/path", "a.example?x", "user@a.example", "ssh://a"),
        *("a.example:0", "a.example:65536", "a.example:https", "127.1:80", "0x7f000001:80"),
        *("192.0.2.0/24", "[a.example]", "localhost", "127.0.0.1", "::1", "a" * 64, 443),
    ],
)
def test_invalid_host_is_refused(text):
    assert "Invalid allow_host" in expect_error(build_run, allow_host=[text]).message


def test_normal_form_of_a_host_is_a_fixed_point():
    generator = random.Random(15)
    parts = [
        "a",
        "B",
        "1",
        "80",
        ".",
        ":",
        "::",
        "*.",
        "[",
        "]",
        "/",
        "é",
        "。",
        "%",
        "-",
        " ",
        "\0",
    ]
    patterns = set()
    for _ in range(5000):
        try:
            patterns.add(parse_host_pattern("".join(generator.choices(parts, k=4))))
        except ValueError:
            continue
    assert len(patterns) > 100
    assert [pattern for pattern in patterns if parse_host_pattern(pattern) != pattern] == []
    assert all(pattern.isascii() and pattern.isprintable() for pattern in patterns)


def test_daemon_refuses_a_host_that_is_not_in_normal_form():
    request = Run("k", "hi", "demo", "/", allow_host=("A.example",))
    assert "'a.example'" in expect_error(validate_options, request).message


@pytest.mark.parametrize(
    ("size", "expected_bytes"),
    [("512M", 512 << 20), (" 4 gb ", 4 << 30), ("1.5GiB", 3 << 29), ("2048k", 2 << 20)],
)
def test_size_is_converted_to_bytes(size, expected_bytes):
    assert build_run(max_memory=size).limits.max_memory == expected_bytes
    assert build_run(max_memory=expected_bytes).limits.max_memory == expected_bytes


@pytest.mark.parametrize("size", ["", "512", 512, "0G", "-1G", "1,5G", "4X", "9" * 19 + "T", True])
def test_invalid_size_is_refused(size):
    assert "Invalid max_memory" in expect_error(build_run, max_memory=size).message


def test_config_table_is_normalized(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    path = tmp_path / "config.toml"
    table = "[sandbox]\ndefault = true\nallow_hosts = ['A.example']\nread = ['~/.cargo/']\n"
    path.write_text(table, encoding="utf-8-sig", newline="\r\n")
    config = ConfigFile(path).read()
    assert config.is_sandbox_default
    assert config.sandbox == Sandbox(("a.example",), read=("/home/user/.cargo",))


@pytest.mark.parametrize("line", ["write = ['cache']", "read = ['']", "allow_hosts = ['*']"])
def test_invalid_config_names_its_key(tmp_path, line):
    path = tmp_path / "config.toml"
    path.write_text(f"[sandbox]\n{line}")
    assert f"sandbox.{line.split()[0]}" in expect_error(ConfigFile(path).read).message


def test_fingerprint_has_the_permissions_that_the_options_imply():
    released_fingerprint = get_fingerprint(Run("k", "hi", "demo", "/"))
    assert get_fingerprint(build_run()) == released_fingerprint
    assert get_fingerprint(build_run(permissions="ask")) == released_fingerprint
    sandboxed = get_fingerprint(build_run(sandbox=True))
    assert sandboxed == get_fingerprint(build_run(sandbox=True, permissions="allow"))
    assert sandboxed != get_fingerprint(build_run(sandbox=True, permissions="ask"))
    assert sandboxed != get_fingerprint(build_run(permissions="allow"))
    assert sandboxed != get_fingerprint(build_run(sandbox=True, allow_host="a.example"))


def test_run_with_default_permissions_matches_a_send_of_its_prompt():
    expected = get_fingerprint(SendPrompt("other", "a1", "hi"))
    assert get_fingerprint(build_run(), as_message=True) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"sandbox": True},
        {"sandbox": False},
        {"allow_host": "a.example"},
        {"max_memory": "1G"},
        {"max_processes": 9},
    ],
)
def test_older_daemon_and_host_are_not_sent_the_option(options):
    request = build_run(**options)
    assert "sandbox" in get_required_features(request)
    older_features = tuple(feature for feature in LINK_FEATURES if feature != "sandbox")
    assert find_incompatibility("h", older_features, request).code == "version_mismatch"
    assert find_incompatibility("h", LINK_FEATURES, request) is None


def test_only_a_grant_with_a_sandbox_needs_the_feature():
    assert "sandbox" in get_required_features(Join("c", Grant("/", sandbox=True)))
    assert "sandbox" not in get_required_features(Join("c", Grant("/"))) + get_required_features(
        build_run()
    )
