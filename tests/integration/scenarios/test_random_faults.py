"""Guarantees under daemon kills and cancels at seeded random times."""

import random
from collections import Counter

import pytest

from tests.support.driver import get_state
from tests.support.processes import kill_together

SEEDS = range(2)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_kills_neither_lose_nor_duplicate_turns(
    home, client, scripted, driver, run_in_background, seed
):
    home.configure({"limits.max_running": 4})
    rng = random.Random(seed)
    agent_id = client.create("scripted").agent_id
    futures, canceled_keys = {}, set()
    for key in (f"k{index}" for index in range(24)):
        call, *target = rng.choice([(client.run,), (client.send, agent_id)])
        options = {} if target else {"provider": "scripted"}
        futures[key] = run_in_background(call, *target, f"say {key}", key=key, **options)
        for _ in range(rng.randrange(1, 30)):
            client.inspect(key)
        if rng.random() < 0.2:
            canceled_keys.add(client.cancel(key, wait=False).key)
        if rng.random() < 0.25:
            pids = list(driver.get_daemon_pids().values())
            kill_together(rng.sample(pids, min(len(pids), rng.choice([1, 1, 2, 5]))))
    results = {key: future.result() for key, future in futures.items()}
    delivery_counts = Counter(scripted.read_prompts())
    for key, operation in results.items():
        if key in canceled_keys and operation.result == "canceled":
            assert delivery_counts[f"say {key}"] <= operation.delivered, operation
        else:
            assert (*get_state(operation), operation.text) == ("settled", "succeeded", key), (
                operation
            )
            assert delivery_counts[f"say {key}"] == 1
    client.stop(agent_id).check()
    assert {driver.wait_until_settled(key).outcome for key in futures} == {"settled"}
    assert driver.get_live_pids() == []
