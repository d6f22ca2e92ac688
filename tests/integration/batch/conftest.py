import json

import pytest


class BatchFile:
    """A batch of scripted agents, whose key is `b`."""

    def __init__(self, home):
        self._home = home
        self.path = home.root / "batch.toml"

    def write(self, top="", **tasks):
        """Each task is its prompt, or a dict of its options."""
        lines = ['key = "b"', top, "[defaults]", 'provider = "scripted"']
        for name, task in tasks.items():
            options = {"id": name} | ({"prompt": task} if isinstance(task, str) else task)
            lines += [
                "[[task]]",
                *(f"{key} = {json.dumps(value)}" for key, value in options.items()),
            ]
        self.path.write_text("\n".join(lines))

    def spawn(self, *arguments, **options):
        return self._home.spawn("batch", self.path, *arguments, **options)

    def cli(self, *arguments, **options):
        return self._home.cli("batch", self.path, *arguments, **options)

    def json(self, *arguments, **options):
        return self._home.json("batch", self.path, *arguments, **options)

    def get_results(self, *arguments, **options):
        return {
            operation["key"]: operation["result"] for operation in self.json(*arguments, **options)
        }


@pytest.fixture
def batch(home):
    return BatchFile(home)
