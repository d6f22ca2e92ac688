import pytest

from tests.support.namespaces import IS_ROOT, Namespace


@pytest.fixture(params=["root", "ordinary"] if IS_ROOT else ["ordinary"])
def switch_user(request, home):
    """Runs a test once for each kind of user.

    Create the test's files, then call it before the first command: it changes their owner.
    """
    if request.param == "root" or not IS_ROOT:
        yield lambda: None
    else:
        with Namespace(home) as namespace:
            yield namespace.drop_root
