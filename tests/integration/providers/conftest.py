import sys
from pathlib import Path

import pytest

from tests.integration.scenarios.conftest import (
    advance_clock,
    client,
    clock,
    containment,
    driver,
    embedded_daemon,
    run_in_background,
)

__all__ = [
    "advance_clock",
    "client",
    "clock",
    "containment",
    "driver",
    "embedded_daemon",
    "run_in_background",
]


@pytest.fixture
def sdk(home):
    """The provider "sdk": an agent on the official SDK, which runs each prompt as Python."""
    agent = Path(__file__).with_name("sdk_agent.py")
    home.add_provider("sdk", [sys.executable, "-P", str(agent), str(home.root)])
    return "sdk"


@pytest.fixture
def add_script(home):
    """`add_script(kind, source)` adds a provider of that kind and name, which is a shell script."""

    def add_provider(kind, source):
        path = home.root / f"{kind}.sh"
        path.write_text(f"#!/bin/sh\n{source}\n")
        path.chmod(0o755)
        home.configure({f"providers.{kind}.kind": kind, f"providers.{kind}.command": [str(path)]})
        return path

    return add_provider


@pytest.fixture
def add_rules(home):
    """Append `[[rules]]`. Call it after any other change to the configuration."""

    def append_rules(*tables):
        with (home.path / "config.toml").open("a") as file:
            for table in tables:
                file.write(
                    "[[rules]]\n" + "".join(f"{key} = '{value}'\n" for key, value in table.items())
                )

    return append_rules
