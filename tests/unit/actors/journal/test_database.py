import shutil
import sqlite3
from contextlib import closing

import pytest

from corral.actors.journal.database import Database
from corral.actors.journal.disk_reserve import DiskReserve
from corral.actors.journal.schema import open_journal
from corral.actors.journal.wal_preallocation import WalPreallocator


def insert_claim(db, name):
    db.execute("INSERT INTO claims VALUES ('', ?, '', ?)", (name, "x" * 500))


def count_claims(db):
    return db.execute("SELECT count(*) FROM claims").fetchone()[0]


@pytest.mark.parametrize("is_disk_full", [False, True])
def test_read_sees_only_commits_that_precede_it(tmp_path, monkeypatch, is_disk_full):
    monkeypatch.setattr(DiskReserve, "is_disk_full", lambda _: is_disk_full)
    with closing(Database(tmp_path / "journal ?#%")) as database:
        database.open()
        with database.begin_read() as reader:
            with database.begin_write() as writer:
                insert_claim(writer, "a")
                assert count_claims(reader) == 0
            assert count_claims(reader) == 0
        with database.begin_read() as reader:
            assert count_claims(reader) == 1
        assert (tmp_path / "journal ?#%-shm").exists() != is_disk_full


def test_exclusive_mode_ends_when_disk_has_space(tmp_path, monkeypatch):
    monkeypatch.setattr(DiskReserve, "is_disk_full", lambda _: True)
    with closing(Database(tmp_path / "journal")) as database:
        database.open()
        with database.begin_write() as writer:
            insert_claim(writer, "a")
        monkeypatch.setattr(DiskReserve, "is_disk_full", lambda _: False)
        database.leave_exclusive_mode()
        with database.begin_read() as reader:
            assert count_claims(reader) == 1
        assert (tmp_path / "journal-shm").exists()


def test_every_commit_is_recovered_from_preallocated_wal(tmp_path):
    path, crash_directory = tmp_path / "live/journal", tmp_path / "crashed"
    path.parent.mkdir()
    crash_directory.mkdir()
    with closing(open_journal(path)) as db, closing(WalPreallocator(path)) as preallocator:
        for index in range(400):
            insert_claim(db, str(index))
            preallocator.extend_wal()
        for name in ("journal", "journal-wal"):  # as a crash leaves them
            shutil.copy(path.with_name(name), crash_directory)
    assert (crash_directory / "journal-wal").stat().st_size % (1 << 20) == 0
    with closing(sqlite3.connect(crash_directory / "journal")) as db:
        assert count_claims(db) == 400
        assert db.execute("PRAGMA integrity_check").fetchone() == ("ok",)
