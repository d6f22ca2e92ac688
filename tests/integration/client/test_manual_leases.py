"""Manual lease renewal and listing by key prefix, as the Temporal worker uses them."""

from tests.support.driver import get_state


def test_manual_lease_expires_without_renewal(client):
    client.run("hold", "scripted", key="long", lease="1h", renew=False, wait=False)
    assert get_state(client.run("hold", "scripted", key="k", lease=0.5, renew=False)) == (
        "settled",
        "canceled",
    )
    assert (client.renew("k").fenced, client.renew("long").fenced) == (True, False)


def test_ops_filters_by_key_prefix(client):
    for key in ("a/z", "a", "a/\U0001f600", "a0", "A/b", "a/%"):
        client.cancel(key)
    assert [op.key for op in client.ops(prefix="a/")] == ["a/z", "a/\U0001f600", "a/%"]
    assert [op.key for op in client.ops(prefix="a/", limit=1)] == ["a/%"]
