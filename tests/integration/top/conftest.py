import asyncio
import time

import pytest

from corral.client.passive import PassiveClient
from corral.top.app import DashboardApp
from tests.integration.batch.conftest import batch  # noqa: F401
from tests.integration.workspaces.conftest import repo  # noqa: F401
from tests.support.processes import TIMEOUT_S


class DashboardDriver:
    """Presses keys in the dashboard and waits for what it displays."""

    def __init__(self, pilot):
        self.app = pilot.app
        self.press = pilot.press

    @property
    def lines(self):
        return [" ".join(row.format_cells()) for row in self.app.table.rows]

    async def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            assert time.monotonic() < deadline, self.lines
            await asyncio.sleep(0.02)

    async def wait_for_rows(self, *prefixes):
        """Wait until there is one row for each of `prefixes`, starting with it."""
        await self.wait_until(
            lambda: (
                len(self.lines) == len(prefixes)
                and all(map(str.startswith, self.lines, prefixes, strict=True))
            )
        )

    async def wait_for_text(self, pane, text):
        """Wait until `text` is rendered in `pane`."""
        await self.wait_until(
            lambda: any(text in pane.render_line(y).text for y in range(pane.size.height))
        )


@pytest.fixture
def run_dashboard(home):
    """Return a function that runs `scenario(driver)` against an open dashboard."""

    def run_dashboard(scenario, size=(120, 30)):
        async def main():
            async with (
                PassiveClient(home.path) as client,
                DashboardApp(client).run_test(size=size) as pilot,
            ):
                await scenario(DashboardDriver(pilot))

        asyncio.run(main())

    return run_dashboard
