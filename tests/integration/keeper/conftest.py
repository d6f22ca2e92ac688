import pytest

from tests.integration.keeper.harness import KeeperHarness, cgroups_are_writable

CONTAINMENTS = ["cgroup", "subreaper"] if cgroups_are_writable() else ["subreaper"]


@pytest.fixture(params=CONTAINMENTS)
def harness(request, tmp_path):
    harness = KeeperHarness(tmp_path / "home", uses_cgroups=request.param == "cgroup")
    yield harness
    harness.close()
