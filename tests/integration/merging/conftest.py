import pytest

from tests.integration.merging.queue_jobs import QueueJobs
from tests.integration.workspaces.conftest import _isolate_git_settings, gate, repo  # noqa: F401


@pytest.fixture
def jobs(tmp_path):
    return QueueJobs(tmp_path)
