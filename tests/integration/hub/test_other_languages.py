"""docs/protocol.md and its schema are sufficient to write a client."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import get_args

import pytest

from corral.protocol.api.request_table import REQUEST_SPECS
from corral.protocol.api.requests import Request
from scripts.schema import build_schema

CHECKOUT = Path(__file__).parents[3]
SCHEMA = CHECKOUT / "docs/protocol.schema.json"
NODE_DIRECTORY = Path(__file__).with_name("node")


@pytest.fixture
def node_modules():
    if not shutil.which("npm"):
        pytest.skip("This needs Node.js.")
    cache_directory = CHECKOUT / ".cache/node-client"
    manifest, installed_manifest = (
        (NODE_DIRECTORY / "package.json").read_text(),
        cache_directory / "installed.json",
    )
    if not (installed_manifest.exists() and installed_manifest.read_text() == manifest):
        cache_directory.mkdir(parents=True, exist_ok=True)
        (cache_directory / "package.json").write_text(manifest)
        subprocess.run(
            ["npm", "install", "--ignore-scripts", "--no-audit"], cwd=cache_directory, check=True
        )
        installed_manifest.write_text(manifest)
    return cache_directory / "node_modules"


def test_published_schema_matches_generated_schema():
    hint = "Run: .venv/bin/python -m scripts.schema >docs/protocol.schema.json"
    assert json.loads(SCHEMA.read_text()) == json.loads(build_schema()), hint


def test_protocol_doc_lists_each_client_request_with_its_permission():
    document = (CHECKOUT / "docs/protocol.md").read_text()
    rows = re.findall(r"^\| (`.*?`) \| (greet|enrol|read|work) \|", document, re.MULTILINE)
    listed = {
        name: permission for names, permission in rows for name in re.findall(r"`(\w+)`", names)
    }
    allowed = (
        request_type
        for request_type in get_args(Request)
        if REQUEST_SPECS[request_type].permission != "own"
    )
    assert listed == {
        request_type.__struct_config__.tag: REQUEST_SPECS[request_type].permission
        for request_type in allowed
    }


def test_node_client_runs_streams_and_cancels(node_modules, fleet, hub, host, scripted):
    token = hub.hub_invite("node", client=True)
    command = ["node", NODE_DIRECTORY / "client.js", token, SCHEMA, "h", "scripted"]
    environ = os.environ | {"NODE_PATH": str(node_modules)}
    results = json.loads(subprocess.check_output(command, env=environ, timeout=90))

    assert (results["member"]["status"], results["welcome"]["protocol"]) == ("joined", 1)
    assert results["first"]["operation"]["text"] == "hello"
    assert results["repeat"]["operation"] == results["first"]["operation"] | {"repeated": True}
    assert results["conflict"]["error"]["code"] == "agent_request_key_conflict"
    assert [event["seq"] for event in results["events"]] == list(
        range(1, len(results["events"]) + 1)
    )
    assert [agent["status"] for agent in results["agents"]] == ["stopped", "running"]
    canceled = results["canceled"]["operation"]
    assert (canceled["outcome"], canceled["result"]) == ("settled", "canceled")
    assert (
        len(scripted.read_agent_pids()) == 2
        and scripted.read_child_pids()
        and not fleet.has_live_processes()
    )
