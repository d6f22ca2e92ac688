import pytest

from tests.unit.session.harness import Harness


@pytest.fixture
def harness():
    return Harness()
