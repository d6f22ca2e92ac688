"""The latency that corral adds to a real agent's start and warm turn, beside direct pipes."""

import json
import operator
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from corral import Client
from scripts.benchmarks.corral_local import get_agent_id, open_client
from scripts.benchmarks.trial import CHECKOUT, Trial, expect_equal
from tests.real_agents.agent_env import prepare
from tests.real_agents.model_server import ModelServer

RunTurn = Callable[[], object]

HARNESS_DIRECTORY = CHECKOUT / "tests/real_agents"
AGENTS_DIR = CHECKOUT / os.environ.get("CORRAL_TEST_AGENTS", ".cache/agents")
PROMPT = "SAY hello"
WARM_UP_TURNS = 5
_ARGUMENTS = {
    "claude": "-p --verbose --input-format=stream-json --output-format=stream-json "
    "--include-partial-messages --permission-prompt-tool=stdio --permission-mode=default",
    "codex": "app-server",
}


def _measure_overhead(name: str, trial: Trial) -> None:
    """Run this module under `isolated`, where the agent can reach only the scripted model."""
    subprocess.run([HARNESS_DIRECTORY / "install", AGENTS_DIR, name], check=True)
    command = [
        f"{HARNESS_DIRECTORY}/isolated",
        f"CORRAL_TEST_AGENTS={AGENTS_DIR}",
        sys.executable,
        "-m",
    ]
    command += [__name__, name, str(trial.root), str(trial.scale)]
    series = json.loads(subprocess.check_output(command, cwd=CHECKOUT))
    turn_ms, start_ms = (statistics.median(series[f"direct-{work}"]) for work in ("turn", "start"))
    print(f"{name} alone: {turn_ms:.1f} ms a turn, {start_ms:.0f} ms a start", file=sys.stderr)
    trial.samples = list(
        map(operator.sub, series["corral-turn"], series["direct-turn"], strict=True)
    )
    start_ratios = map(
        operator.truediv, series["corral-start"], series["direct-start"], strict=True
    )
    trial.series["start"] = list(start_ratios)[1:]  # the first pair fills the page cache
    trial.drop_warm_up(WARM_UP_TURNS)


measure_claude = partial(_measure_overhead, "claude")
measure_codex = partial(_measure_overhead, "codex")


def _start_direct_conversation(name: str, process: subprocess.Popen[bytes]) -> RunTurn:
    """Start a conversation. Return a function that runs one turn and returns its answer."""

    def send_request(request: object, **final_fields: object) -> list[Any]:
        assert process.stdin and process.stdout
        process.stdin.write(json.dumps(request).encode() + b"\n")
        process.stdin.flush()
        frames: list[Any] = []
        while not (frames and final_fields.items() <= frames[-1].items()):
            frames.append(json.loads(process.stdout.readline()))
        return frames

    if name == "claude":
        prompt = {"type": "user", "message": {"role": "user", "content": PROMPT}}
        return lambda: send_request(prompt, type="result")[-1]["result"]
    client_info = {"clientInfo": {"name": "bare", "version": "0"}}
    send_request({"id": 1, "method": "initialize", "params": client_info}, id=1)
    thread_options = {"approvalPolicy": "untrusted"}
    thread_result = send_request(
        {"id": 2, "method": "thread/start", "params": thread_options}, id=2
    )[-1]["result"]
    turn_params = {
        "threadId": thread_result["thread"]["id"],
        "input": [{"type": "text", "text": PROMPT}],
    }
    start_request = {"id": 3, "method": "turn/start", "params": turn_params}
    return lambda: "".join(
        frame["params"]["delta"]
        for frame in send_request(start_request, method="turn/completed")
        if frame.get("method") == "item/agentMessage/delta"
    )


@contextmanager
def _open_direct_agent(name: str, cwd: Path, env: dict[str, str]) -> Iterator[RunTurn]:
    argv, pipe = [name, *_ARGUMENTS[name].split()], subprocess.PIPE
    # Start a new session, as corral does: the scheduler may divide CPU time by session.
    with subprocess.Popen(
        argv, env=env, cwd=cwd, stdin=pipe, stdout=pipe, start_new_session=True
    ) as process:
        yield _start_direct_conversation(name, process)


@contextmanager
def _open_corral_agent(
    client: Client, name: str, cwd: Path, env: dict[str, str]
) -> Iterator[RunTurn]:
    agent_id = get_agent_id(client.create(name, cwd=cwd, env=env).check())
    yield lambda: client.send(agent_id, PROMPT).check().text
    client.stop(agent_id).check()


def _sample_interleaved(name: str, trial: Trial) -> None:
    """Interleave direct and corral work, so that both have the same load and history length."""
    with ModelServer() as model, open_client(trial) as client, ExitStack() as warm_agents:
        cwd, env = trial.root / "work", prepare(name, trial.root / "user", model.port, AGENTS_DIR)
        openers: dict[str, Callable[..., AbstractContextManager[RunTurn]]] = {
            "direct": _open_direct_agent,
            "corral": partial(_open_corral_agent, client),
        }
        for _ in trial.scale_range(8):
            for driver, open_agent in openers.items():
                with ExitStack() as stack, trial.measure(name=f"{driver}-start"):
                    expect_equal(stack.enter_context(open_agent(name, cwd, env))(), "hello")
        turn_functions = {
            driver: warm_agents.enter_context(open_agent(name, cwd, env))
            for driver, open_agent in openers.items()
        }
        for _ in trial.scale_range(100 + WARM_UP_TURNS):
            for driver, run_turn in turn_functions.items():
                with trial.measure(name=f"{driver}-turn"):
                    expect_equal(run_turn(), "hello")
        expect_equal(model.count(PROMPT), sum(map(len, trial.series.values())))


if __name__ == "__main__":
    if "ISOLATED" not in os.environ:
        sys.exit("Real agents run only under `isolated`. Use scripts/bench 'real-*'.")
    isolated_trial = Trial(Path(sys.argv[2]), float(sys.argv[3]))
    _sample_interleaved(sys.argv[1], isolated_trial)
    print(json.dumps(isolated_trial.series))
