from tests.integration.scenarios.conftest import client, driver

__all__ = ["client", "driver"]
