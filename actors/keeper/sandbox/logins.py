"""Keeps a sandbox's copy of a login file and the user's file in step, while tokens are refreshed.

A mount would not do: agents replace the file, which fails inside a sandbox and detaches the mount
outside it. And only tokens return, since some of these files can also name a program to run.
"""

import os
import select
import time
from contextlib import suppress
lazy import json

from corral.actors.keeper.records import KeeperStatus
from corral.actors.keeper.service import Service

# The user's file, the sandbox's copy, and the user's content as of the last synchronization.
type LoginPaths = tuple[str, str, str]

_INTERVAL_S = 0.5
_MAX_FILE_BYTES = 1 << 20
_TOKEN_KEY_SUFFIXES = ("token", "access", "refresh", "expires", "expiresat", "expiry_date")


class LoginWatcher(Service):
    def __init__(self, logins: list[LoginPaths], status: KeeperStatus) -> None:
        self._status = status
        self._stamps = {paths: _get_stamps(paths) for paths in logins}
        self._timer_fd = os.timerfd_create(time.CLOCK_MONOTONIC)
        os.timerfd_settime(self._timer_fd, initial=_INTERVAL_S, interval=_INTERVAL_S)

    def register(self, poller: select.poll) -> None:
        poller.register(self._timer_fd, select.POLLIN)

    def handle_ready_fds(self, ready_fds: dict[int, int]) -> None:
        if self._timer_fd in ready_fds:
            os.read(self._timer_fd, 8)
        elif not (self._status.exited or self._status.stop_level):
            return
        for paths, previous_stamps in self._stamps.items():
            if (stamps := _get_stamps(paths)) != previous_stamps:
                with suppress(OSError):  # the next interval retries
                    synchronize_login(*paths)
                    self._stamps[paths] = stamps


def synchronize_login(user_path: str, copy_path: str, base_path: str) -> None:
    """A three-way merge, in which the user's file wins a conflict."""
    user_path = os.path.realpath(user_path)
    user, copy, base = map(_read_json, (user_path, copy_path, base_path))
    if user is None:  # it is being written
        return
    merged = _merge_tokens(user, copy, base)
    if merged != user:
        replace_file(user_path, json.dumps(merged).encode(), is_durable=True)
    if user != base or not os.path.lexists(copy_path):
        replace_file(copy_path, json.dumps(merged).encode())
    if merged != base:
        replace_file(base_path, json.dumps(merged).encode())


def replace_file(path: str, content: bytes, is_durable: bool = False) -> None:
    """Follow no link in the directory of `path`, which a sandbox may be able to write."""
    temporary_path = f"{path}.{os.urandom(8).hex()}"
    with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        try:
            file.write(content)
            file.flush()
            if is_durable:
                os.fsync(file.fileno())
            os.replace(temporary_path, path)
        except OSError:
            os.unlink(temporary_path)
            raise


def _merge_tokens(user: object, copy: object, base: object, key: str = "") -> object:
    if isinstance(user, dict) and isinstance(copy, dict) and isinstance(base, dict):
        return {key: _merge_tokens(user[key], copy.get(key), base.get(key), key) for key in user}
    is_token = key.lower().endswith(_TOKEN_KEY_SUFFIXES) and isinstance(copy, str | int | float)
    return copy if is_token and copy and user == base else user


def _read_json(path: str) -> object:
    """Return None unless `path` is a regular file with JSON in it."""
    with suppress(OSError, ValueError, RecursionError):
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            return json.loads(os.pread(fd, _MAX_FILE_BYTES, 0))
        finally:
            os.close(fd)
    return None


def _get_stamps(paths: LoginPaths) -> list[tuple[int, int, int]]:
    stamps = []
    for path in paths[:2]:
        with suppress(OSError):
            status = os.stat(path)
            stamps.append((status.st_ino, status.st_size, status.st_ctime_ns))
    return stamps
