"""The record format of daemon.log."""

import json
import logging
import sys

from corral.actors.daemon import logs


def test_record_with_control_characters_and_traceback_is_one_line(tmp_path):
    try:
        raise ValueError("two\nlines \udcff")
    except ValueError:
        record = logging.makeLogRecord({"msg": "\x1b\udcff\n", "exc_info": sys.exc_info()})
    logs.LogFile(tmp_path / "log").handle(record)
    [line] = (tmp_path / "log").read_bytes().splitlines()
    assert json.loads(line)["exception"].endswith("ValueError: two\nlines \\udcff")
