"""How the time of `corral report` grows with the number of tasks."""

from collections.abc import Iterator
from contextlib import contextmanager

from corral import Client
from scripts.benchmarks.corral_local import PROVIDER, open_scratch_home
from scripts.benchmarks.trial import Trial, expect_equal

_KEY = "batch"


@contextmanager
def _open_finished_batch(trial: Trial, task_count: int) -> Iterator[Client]:
    """Each batch has a home of its own, so that the larger does not slow the smaller's report."""
    root = trial.root / str(task_count)
    with open_scratch_home(Trial(root, trial.scale)) as home, Client(home.path) as client:
        tables = (f'[[task]]\nid = "{index}"\nprompt = "say hi"\n' for index in range(task_count))
        (root / "batch.toml").write_text("".join(tables))
        client.batch(root / "batch.toml", key=_KEY, provider=PROVIDER)
        expect_equal(client.report(_KEY, format="html").count("<article"), task_count)
        yield client


def measure_growth(trial: Trial) -> None:
    task_count = len(trial.scale_range(100))
    with (
        _open_finished_batch(trial, task_count) as small_client,
        _open_finished_batch(trial, 10 * task_count) as large_client,
    ):
        for _ in trial.scale_range(7):
            for name, client in (("small", small_client), ("large", large_client)):
                with trial.measure(name=name):
                    client.report(_KEY, format="html")
            trial.add_sample("", trial.series["large"][-1] / trial.series["small"][-1])
