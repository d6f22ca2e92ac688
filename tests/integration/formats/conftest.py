import json
import sys

import pytest

from tests.integration.formats import release
from tests.integration.formats.driver import Driver
from tests.support.processes import wait_until

pytest.register_assert_rewrite("tests.integration.formats.checks")

NEXT_BOOT_ID = "00000000-0000-4000-8000-000000000002"


@pytest.fixture(scope="session")
def fixture_root(tmp_path_factory):
    """The extracted fixture, for tests that only read it."""
    return release.extract_fixture(release.FIXTURES, tmp_path_factory.mktemp("stored"))


@pytest.fixture(scope="session")
def listings(fixture_root):
    """What the release's daemons returned just before they were killed."""
    return json.loads((fixture_root / "listings.json").read_bytes())


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return release.extract_fixture(release.FIXTURES, tmp_path_factory.mktemp("rebooted"))


@pytest.fixture(scope="module")
def driver(root):
    """Today's daemons on a copy of the fixture, as after a reboot."""
    command = [sys.executable, "-m", "tests.integration.formats.driver", release.FIXTURE_ROOT]
    with Driver(release.build_isolated_command(root, NEXT_BOOT_ID, *command)) as driver:
        for home_name in ("hub", "host"):
            driver.call("daemon_start", home=home_name)
        wait_until(lambda: driver.call("hub_status", home="host")["membership"]["connected"])
        yield driver
    for home_name in ("hub", "host"):
        log = (root / home_name / "state/daemon.log").read_text()
        assert "Traceback" not in log, log
