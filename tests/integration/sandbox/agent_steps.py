"""Builds the prompts of requesting_agent.py, and runs them through the CLI."""

import json
import os
import sys
from pathlib import Path

PROVIDER = "requesting"
_SOURCE = Path(__file__).with_name("requesting_agent.py").read_text()


def add_provider(home, name=PROVIDER):
    home.add_provider(name, [os.path.realpath(sys.executable), "-I", "-S", "-c", _SOURCE])


def run_steps(home, options, *steps, **cli_options):
    """Return the operation, and the result of each step."""
    arguments = ("run", "-p", PROVIDER, "--permissions", "allow", *options, json.dumps(steps))
    operation = home.cli(*arguments, "--json", **cli_options).json
    assert operation["result"] == "succeeded", operation["error"]["message"]
    return operation, json.loads(operation["text"])


def build_tool_step(name, **arguments):
    return "tool", {"name": name, "arguments": arguments}


def build_spawn_step(*steps, **task):
    return build_tool_step("spawn_agents", tasks=[{"prompt": json.dumps(steps), **task}])


def parse_child_results(tool_result):
    (child,) = tool_result["agents"]
    assert child["result"] == "succeeded", child
    return json.loads(child["text"])
