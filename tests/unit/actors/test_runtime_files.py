from corral.actors.daemon.state_check import RuntimeFiles
from corral.protocol.storage.home import Home


def test_socket_removed_before_first_listing_is_detected(tmp_path):
    home = Home(tmp_path)
    home.create()
    (home.run / "gateway.sock").touch()
    with home.daemon_lock.open("w") as lock:
        files = RuntimeFiles(home, lock.fileno())
        assert files.are_intact(["gateway"])
        assert not files.are_intact(["gateway", "keepers"])
