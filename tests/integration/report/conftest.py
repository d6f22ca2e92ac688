from tests.integration.batch.conftest import batch  # noqa: F401
from tests.integration.workspaces.conftest import _isolate_git_settings, repo  # noqa: F401
