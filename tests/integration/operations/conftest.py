from tests.integration.scenarios.conftest import client, driver, process_holder  # noqa: F401
