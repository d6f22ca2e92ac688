from tests.integration.scenarios.conftest import client, clock, driver, embedded_daemon

__all__ = ["client", "clock", "driver", "embedded_daemon"]
