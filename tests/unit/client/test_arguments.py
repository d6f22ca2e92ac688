"""Arguments are converted, or rejected by name before anything is sent."""

import inspect
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from freezegun import freeze_time

from corral import AsyncClient, Client, CorralError
from corral.client import arguments, builders, options
from corral.protocol.api import requests


@pytest.mark.parametrize("duration", [90, 90.0, "90", "90s", "1m30s", timedelta(seconds=90)])
def test_duration_formats_convert_to_seconds(duration):
    assert arguments.convert_limits({"timeout": duration, "lease": None}) == {"timeout": 90}


@pytest.mark.parametrize(
    "deadline",
    [
        "2031-05-04T18:30:00Z",
        " 2031-05-04t18:30z\n",
        "2031-05-04 20:30:00+02:00",
        "20310504T183000Z",
        datetime(2031, 5, 4, 18, 30, tzinfo=UTC),
    ],
)
def test_deadline_formats_convert_to_unix_time(deadline):
    with freeze_time("2031-05-04T18:00:00Z"):
        assert arguments.convert_limits({"deadline": deadline})["deadline"] - time.time() == 1800


def test_deadline_without_offset_is_local_time(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EAST-2")
        time.tzset()
        local = arguments.convert_limits({"deadline": "2031-05-04T20:30"})
    time.tzset()
    assert local == arguments.convert_limits({"deadline": "2031-05-04T18:30Z"})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("prompt", b"bytes"),
        ("prompt", Path("prompt.txt")),
        ("prompt", ""),
        ("prompt", "caf\udce9"),
        ("provider", 1),
        ("key", ""),
        ("key", "k" * 513),
        ("key", 42),
        ("permissions", "everything"),
        ("keep", "no"),
        ("worktree", "no"),
        ("renew", "no"),
        ("on_event", "print"),
        ("host", 1),
        ("host", ""),
        ("budget", "much"),
        ("timeout", "soon"),
        ("timeout", -1),
        ("timeout", float("nan")),
        ("timeout", True),
        ("lease", 0),
        ("deadline", "tomorrow"),
        ("deadline", 5),
        ("cwd", "no/such/directory"),
        ("cwd", "nul\0"),
        ("cwd", 3),
        ("env", ["A=b"]),
        ("env", {"A": 1}),
        ("env", {"A=": "b"}),
        ("env", {"A": "b\0C=d"}),
    ],
)
def test_invalid_argument_is_named_and_starts_no_daemon(client, name, value):
    with pytest.raises(CorralError, match=f"Invalid {name}") as raised:
        client.run(**{"prompt": "hi", "provider": "demo", name: value})
    assert raised.value.code == "invalid_request"
    assert not client.daemon_status().running


@pytest.mark.parametrize("name", ["key", "branch", "base", "title"])
def test_empty_argument_is_reported_as_empty(client, name):
    with pytest.raises(CorralError, match=f"Invalid {name}: it is empty"):
        client.run("hi", provider="demo", **{name: ""})


def test_misspelt_option_raises_type_error(client):
    with pytest.raises(TypeError, match="timout"):
        client.run("hi", provider="demo", timout=1)


def test_option_of_another_method_raises_type_error(client):
    with pytest.raises(TypeError, match="model"):
        client.exec(["true"], model="m")  # its request, Run, does have that field


@pytest.mark.parametrize(
    ("request_type", "options_types"),
    [
        (requests.Run, (options.RunOptions, options.ExecOptions)),
        (requests.Create, (options.CreateOptions,)),
        (requests.SendPrompt, (options.SendOptions,)),
        (requests.CreateWorkspace, (options.CreateWorkspaceOptions,)),
        (requests.Limits, (options.LimitOptions,)),
        (requests.Worktree, (options.NewWorkspaceOptions,)),
    ],
)
def test_every_request_field_has_an_option(request_type, options_types):
    names = {name for options_type in options_types for name in options_type.__optional_keys__}
    positional_or_derived = {"prompt", "provider", "agent", "argv", "limits"}
    positional_or_derived |= {
        "has_default_permissions",
        "hub_renews",
        "inherits_cwd",
        "check_scope",
        "base_from",
    }
    assert set(request_type.__struct_fields__) - names <= positional_or_derived


def test_build_run_nests_limits_and_worktree_and_omits_call_options():
    run_options = {"key": "k", "cwd": "sub", "branch": "b", "timeout": "1m", "model": "m"}
    call_options = {"host": "h", "env": {"A": "b"}, "on_event": print, "renew": False}
    assert builders.build_run("hi", "demo", run_options | call_options, None) == requests.Run(
        key="k",
        prompt="hi",
        provider="demo",
        cwd="sub",
        model="m",
        has_default_permissions=True,
        worktree=requests.Worktree(branch="b"),
        limits=requests.Limits(timeout=60),
    )


def test_lease_without_wait_is_rejected(client):
    with pytest.raises(CorralError, match="Invalid lease"):
        client.run("hi", provider="demo", lease=5, wait=False)


def test_resolve_directory_follows_symlink(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    assert arguments.resolve_directory(tmp_path / "link") == str((tmp_path / "real").resolve())


def test_both_clients_have_same_signatures():
    def get_signatures(client_type):
        names = (name for name in dir(client_type) if not name.startswith("_"))
        return {name: inspect.signature(getattr(client_type, name)).parameters for name in names}

    assert get_signatures(Client) == get_signatures(AsyncClient)


@pytest.mark.parametrize(
    ("platform", "name"),
    [("win32", "Windows"), ("darwin", "macOS"), ("freebsd14", "FreeBSD"), ("aix", "aix")],
)
def test_unsupported_platform_error_names_platform(monkeypatch, platform, name):
    with monkeypatch.context() as patch, pytest.raises(CorralError, match=f"not run on {name}:"):
        patch.setattr(sys, "platform", platform)
        Client()
