"""Measurements of `AsyncClient`, fsync counts, trace recording and replay."""

import asyncio
import re
import signal
import subprocess
from itertools import cycle

from corral import AsyncClient, Client
from scripts.benchmarks import corral_local
from scripts.benchmarks.trial import AGENT_COUNT, CHUNK_BYTES, CHUNK_COUNT, Trial, expect_equal


async def _run_echo_turn(client: AsyncClient, agent: str, key: str) -> None:
    expect_equal((await client.send(agent, "say hi", key=key)).check().text, "hi")


def measure_async_turn(trial: Trial) -> None:
    async def run_turns(agent: str) -> None:
        async with AsyncClient(home=trial.root / "home") as client:
            for _ in trial.scale_range(1000):
                with trial.measure():
                    await _run_echo_turn(client, agent, trial.generate_key())

    with corral_local.open_client(trial) as client:
        asyncio.run(run_turns(corral_local.create_agent(client)))
    trial.expect_prompts(len(trial.samples))
    trial.drop_warm_up(20)


def measure_async_throughput(trial: Trial) -> None:
    turns = trial.scale_range(100)

    async def run_agent_turns(client: AsyncClient, agent: str) -> None:
        for _ in turns:
            await _run_echo_turn(client, agent, trial.generate_key())

    async def run_turns(agents: list[str]) -> None:
        async with AsyncClient(home=trial.root / "home") as client:
            for _ in trial.scale_range(3):
                with trial.measure(len(agents) * len(turns)):
                    await asyncio.gather(*(run_agent_turns(client, agent) for agent in agents))

    with corral_local.open_client(trial) as client:
        asyncio.run(run_turns([corral_local.create_agent(client) for _ in range(AGENT_COUNT)]))
    trial.expect_prompts(len(trial.samples) * AGENT_COUNT * len(turns))


def measure_async_cancel(trial: Trial) -> None:
    async def cancel_turns(sync_client: Client) -> None:
        async with AsyncClient(home=trial.root / "home") as client:
            for _ in trial.scale_range(40):
                corral_local.start_turn(sync_client, "block", key := trial.generate_key())
                with trial.measure():
                    expect_equal((await client.cancel(key, wait=False)).fenced, True)
                corral_local.expect_canceled(trial, await client.wait(key))

    with corral_local.open_client(trial) as client:
        asyncio.run(cancel_turns(client))
    trial.drop_warm_up()


def measure_async_stream(trial: Trial) -> None:
    async def read_text(client: AsyncClient, agent: str, after: int) -> int:
        size = CHUNK_COUNT * CHUNK_BYTES
        async for event in client.events(agent, after=after, follow=True):
            if event.type == "text" and (size := size - len(event.text or "")) <= 0:
                break
        expect_equal(size, 0)
        return event.seq

    async def run_turns(agent: str) -> None:
        cursor = 0
        async with AsyncClient(home=trial.root / "home") as client:
            for _ in trial.scale_range(5):
                with trial.measure(CHUNK_COUNT):
                    await client.send(
                        agent,
                        f"stream {CHUNK_COUNT}",
                        key=(key := trial.generate_key()),
                        wait=False,
                    )
                    cursor = await read_text(client, agent, cursor)
                (await client.wait(key)).check()

    with corral_local.open_client(trial) as client:
        asyncio.run(run_turns(corral_local.create_agent(client)))


def measure_syncs(trial: Trial) -> None:
    """Count fsync calls with strace: one per turn for the intent, and one for the receipt."""
    with corral_local.open_client(trial) as client:
        agent, turns = corral_local.create_agent(client), trial.scale_range(200)
        core_pid = next(
            process.pid for process in client.daemon_status().processes if process.role == "core"
        )
        command = ["strace", "--follow-forks", "--trace=fsync,fdatasync", f"--attach={core_pid}"]
        log = trial.root / "strace.log"
        with subprocess.Popen([*command, f"--output={log}"], stderr=subprocess.PIPE) as strace:
            assert strace.stderr
            expect_equal(b"attached" in strace.stderr.readline(), True)
            for _ in turns:
                corral_local.run_echo_turn(client, agent, trial.generate_key())
            strace.send_signal(signal.SIGINT)
        trial.samples = [len(re.findall(r"sync\(", log.read_text())) / len(turns)]


def measure_trace_overhead(trial: Trial) -> None:
    """Alternate short bursts, because machine speed drifts by more than the overhead."""
    untraced_trial = Trial(trial.root / "untraced", trial.scale)
    with (
        corral_local.open_client(trial) as traced,
        corral_local.open_client(untraced_trial, trace_mib=0) as untraced,
    ):
        bursts = [_Burst(trial, traced), _Burst(untraced_trial, untraced)]
        for _ in trial.scale_range(10):
            for burst in bursts:
                burst.run()
    pairs = zip(trial.samples, untraced_trial.samples, strict=True)
    trial.samples = [
        100 * (1 - traced_rate / untraced_rate) for traced_rate, untraced_rate in pairs
    ]


class _Burst:
    def __init__(self, trial: Trial, client: Client) -> None:
        self._trial, self._client = trial, client
        self._agents = [corral_local.create_agent(client) for _ in range(AGENT_COUNT)]

    def run(self) -> None:
        trial = self._trial
        trial.measure_throughput(
            self._agents,
            lambda agent: corral_local.run_echo_turn(self._client, agent, trial.generate_key()),
            20,
        )


def measure_replay(trial: Trial, agent_count: int) -> None:
    """Sample the whole `corral replay` command, in ms for each 1,000 steps."""
    with corral_local.open_scratch_home(trial) as home, Client(home=home.path) as client:
        agent_cycle = cycle([corral_local.create_agent(client) for _ in range(agent_count)])
        for _ in trial.scale_range(10_000):
            corral_local.run_echo_turn(client, next(agent_cycle), trial.generate_key())
        client.daemon_stop()
        home.json("trace", "export", "-o", path := trial.root / "trace.jsonl")
        step_count = home.json("replay", path)["steps"]
        for _ in range(5):
            with trial.measure():
                expect_equal(home.json("replay", path), {"steps": step_count, "diverged": False})
    trial.samples = [duration_ms * 1000 / step_count for duration_ms in trial.samples]
