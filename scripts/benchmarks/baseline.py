"""The baseline, reported as "floor": agent.py driven directly over pipes, with no storage."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from scripts.benchmarks.trial import AGENT_COUNT, CHUNK_BYTES, CHUNK_COUNT, Trial, expect_equal


class PipeClient:
    def __init__(self, stdin: IO[bytes], stdout: IO[bytes], cwd: str) -> None:
        self._stdin, self._stdout = stdin, stdout
        self._send_message(id=1, method="initialize", params={"protocolVersion": 1})
        self.read_message()
        self._send_message(id=1, method="session/new", params={"cwd": cwd, "mcpServers": []})
        self._session_id = self.read_message()["result"]["sessionId"]

    def read_message(self) -> Any:
        return json.loads(self._stdout.readline())

    def send_prompt(self, prompt: str) -> None:
        params = {"sessionId": self._session_id, "prompt": [{"type": "text", "text": prompt}]}
        self._send_message(id=1, method="session/prompt", params=params)

    def run_turn(self, prompt: str) -> str:
        self.send_prompt(prompt)
        chunks = []
        while "result" not in (message := self.read_message()):
            chunks.append(message["params"]["update"]["content"]["text"])
        return "".join(chunks)

    def run_echo_turn(self) -> None:
        expect_equal(self.run_turn("say hi"), "hi")

    def cancel_turn(self) -> None:
        self._send_message(method="session/cancel", params={"sessionId": self._session_id})
        expect_equal(self.read_message()["result"], {"stopReason": "cancelled"})

    def _send_message(self, **message: object) -> None:
        self._stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self._stdin.flush()


@contextmanager
def start_agent(trial: Trial) -> Iterator[PipeClient]:
    pipe = subprocess.PIPE
    with subprocess.Popen(trial.agent_command, stdin=pipe, stdout=pipe) as process:
        assert process.stdin and process.stdout
        yield PipeClient(process.stdin, process.stdout, str(trial.root))


def measure_first_reply(trial: Trial) -> None:
    for _ in trial.scale_range(40):
        with ExitStack() as stack, trial.measure():
            stack.enter_context(start_agent(trial)).run_echo_turn()
    trial.drop_warm_up()


def measure_turn(trial: Trial) -> None:
    with start_agent(trial) as agent:
        for _ in trial.scale_range(2000):
            with trial.measure():
                agent.run_echo_turn()


def measure_throughput(trial: Trial) -> None:
    with ExitStack() as stack:
        agents = [stack.enter_context(start_agent(trial)) for _ in range(AGENT_COUNT)]
        trial.expect_prompts(trial.measure_throughput(agents, PipeClient.run_echo_turn, 200))


def measure_interrupt(trial: Trial) -> None:
    with start_agent(trial) as agent:
        for _ in trial.scale_range(100):
            agent.send_prompt("block")
            agent.read_message()
            with trial.measure():
                agent.cancel_turn()


def measure_stream(trial: Trial) -> None:
    with start_agent(trial) as agent:
        for _ in trial.scale_range(5):
            with trial.measure(CHUNK_COUNT):
                expect_equal(
                    len(agent.run_turn(f"stream {CHUNK_COUNT}")), CHUNK_COUNT * CHUNK_BYTES
                )
