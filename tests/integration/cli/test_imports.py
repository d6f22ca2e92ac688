"""No feature's import slows another command's start."""

import re
import subprocess
import sys

import pytest

ALLOWED_PACKAGES = {
    "click",
    "msgspec",
    "zmq",
    "corral",
    "corral.cli",
    "corral.client",
    "corral.protocol",
    "corral.render",
}
SLOW_MODULES = {
    "asyncio",
    "sqlite3",
    "ssl",
    "logging",
    "multiprocessing",
}  # of the standard library
COMMON_UNUSED_MODULES = {
    "corral.client.batch",
    "corral.protocol.api.command_output",
    "corral.protocol.config.file",
    "corral.protocol.storage.event_log",
    "json",
    "msgspec.inspect",
    "random",
    "subprocess",
    "textwrap",
}
QUERY_UNUSED_MODULES = COMMON_UNUSED_MODULES | {
    "corral.cli.foreground",
    "corral.client.builders",
    "corral.client.options",
}
TURN_UNUSED_MODULES = COMMON_UNUSED_MODULES | {"corral.cli.descendants", "shlex"}


def get_packages(names):
    return {re.match(r"corral\.\w+|\w+", name)[0] for name in names}


def parse_imported_modules(report):
    return set(re.findall(r"^import time: +\d+ \| +\d+ \| +(\S+)$", report, re.MULTILINE))


@pytest.mark.parametrize(
    "line",
    [
        "run -p scripted --title a hello",
        "exec -- true",
        "ls",
        "ops --json",
        "cancel k",
        "workspace ls",
        "daemon status",
        "--help",
    ],
)
def test_command_imports_only_allowed_packages(home, line):
    home.json("daemon", "start")
    finished = home.cli(*line.split(), env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert finished.code == 0, finished
    command = [sys.executable, "-X", "importtime", "-c", "import click, msgspec, zmq"]
    baseline = parse_imported_modules(
        subprocess.run(command, capture_output=True, text=True, check=True).stderr
    )
    loaded = get_packages(parse_imported_modules(finished.stderr) - baseline)
    assert "corral.client" in loaded
    assert loaded - (sys.stdlib_module_names - SLOW_MODULES) - ALLOWED_PACKAGES == set()


def test_package_imports_with_lazy_imports_disabled():
    """This fails if a lazy import hides an import cycle."""
    source = (
        "import sys; sys.set_lazy_imports_filter(lambda importer, *_: 'corral' not in importer); "
        "import corral, corral.temporal.workflows; assert 'corral.client.blocking' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", source], check=True)


@pytest.mark.parametrize(
    ("line", "unused_modules"),
    [
        ("--version", {"msgspec", "zmq", "pathlib", "corral.cli.options", "corral.render"}),
        ("ls", QUERY_UNUSED_MODULES | {"corral.cli.descendants", "shlex"}),
        ("inspect first", QUERY_UNUSED_MODULES | {"corral.cli.descendants"}),
        ("logs first", QUERY_UNUSED_MODULES),
        ("cancel first", QUERY_UNUSED_MODULES),
        ("wait first", QUERY_UNUSED_MODULES),
        ("run -p scripted hello", TURN_UNUSED_MODULES),
        ("send first hello", TURN_UNUSED_MODULES),
    ],
)
def test_command_does_not_import_unused_modules(home, line, unused_modules):
    home.json("run", "-p", "scripted", "--key", "first", "hello")
    finished = home.cli(*line.split(), env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert finished.code == 0, finished
    loaded = parse_imported_modules(finished.stderr)
    assert "corral.cli.app" in loaded
    assert loaded & unused_modules == set()
