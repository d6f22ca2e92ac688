import time

import pytest
from freezegun import freeze_time

from corral.actors.runtime.clock import load_shared_clock


def test_clock_is_unchanged_within_boot_after_wall_clock_jump(tmp_path):
    first_clock = load_shared_clock(tmp_path)
    assert first_clock.now() == pytest.approx(time.time(), abs=5)
    with freeze_time("2001-01-01"):
        assert load_shared_clock(tmp_path) == first_clock


def test_wall_clock_deadline_keeps_its_remaining_duration(tmp_path):
    clock = load_shared_clock(tmp_path)
    with freeze_time("2001-01-01"):
        deadline = clock.convert_from_wall_time(time.time() + 600)
    assert deadline - clock.now() == pytest.approx(600, abs=5)


def test_new_boot_resets_clock_to_wall_time(tmp_path):
    (tmp_path / "clock-an-earlier-boot").symlink_to("12345.0")
    assert load_shared_clock(tmp_path).now() == pytest.approx(time.time(), abs=5)
    assert len(list(tmp_path.iterdir())) == 1
