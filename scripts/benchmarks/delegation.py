"""Measurements of `corral mcp`, called directly over pipes."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from corral import Client
from scripts.benchmarks.corral_local import (
    PROVIDER,
    expect_canceled,
    open_scratch_home,
    wait_for_ready,
)
from scripts.benchmarks.trial import Trial, expect_equal
from tests.support.mcp_caller import McpClient


@contextmanager
def start_mcp_server(trial: Trial) -> Iterator[McpClient]:
    with open_scratch_home(trial) as home:
        home.json("daemon", "start")
        yield McpClient(home.spawn("mcp", "-p", PROVIDER, stdin=subprocess.PIPE, stderr=None))


def measure_turn(trial: Trial) -> None:
    with start_mcp_server(trial) as caller:
        key = caller.spawn("say hi")[0]["key"]
        for _ in trial.scale_range(500):
            with trial.measure():
                result = caller.call("send", key=key, prompt="say hi", name=trial.generate_key())
            expect_equal(result["agents"][0]["text"], "hi")
    trial.expect_prompts(len(trial.samples) + 1)
    trial.drop_warm_up(20)


def measure_first_reply(trial: Trial) -> None:
    with start_mcp_server(trial) as caller:
        for _ in trial.scale_range(40):
            with trial.measure():
                expect_equal(
                    caller.spawn({"prompt": "say hi", "name": trial.generate_key()})[0]["text"],
                    "hi",
                )
    trial.expect_prompts(len(trial.samples))
    trial.drop_warm_up()


def measure_cancel(trial: Trial) -> None:
    with start_mcp_server(trial) as caller, Client(home=trial.root / "home") as client:
        for _ in trial.scale_range(40):
            key = caller.spawn({"prompt": "block", "name": trial.generate_key()}, wait_seconds=0)[
                0
            ]["key"]
            wait_for_ready(client, key)
            with trial.measure():
                caller.call("cancel", keys=[key])
            expect_canceled(trial, client.inspect(key))
    trial.drop_warm_up()
