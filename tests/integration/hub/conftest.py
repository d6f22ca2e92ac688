import contextlib

import pytest

from tests.integration.hub.harness import Fleet


@pytest.fixture
def fleet(tmp_path, scripted):
    with contextlib.ExitStack() as resources:
        yield Fleet(tmp_path, scripted, resources)


@pytest.fixture
def hub(fleet):
    """The client of the hub's owner."""
    return fleet.hub.client


@pytest.fixture
def host(fleet):
    """The host `h`, joined with the default grant."""
    return fleet.add_host()
