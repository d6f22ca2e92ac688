"""Bounded loads for the tests of resource limits. Run as `python -I -S resource_load.py STEP...`.

A step is `NAME=NUMBER`, and names a function below. Sizes are in MiB.
"""

import mmap
import os
import sys
import time

LIFETIME_S = 20
buffers = []


def allocate(size):
    buffers.append(bytearray(b"x") * (int(size) << 20))


def overwrite(_):
    for buffer in buffers:
        buffer[:: mmap.PAGESIZE] = bytes(len(buffer) // mmap.PAGESIZE)


def map_file(size):
    with open("mapped", "w+b") as file:
        file.truncate(int(size) << 20)
        buffers.append(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    assert not any(buffers[-1][:: mmap.PAGESIZE])


def compute(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass


def fork(count):
    """The children run the remaining steps too."""
    for _ in range(int(count)):
        if os.fork() == 0:
            return


def leave_zombies(count):
    for _ in range(int(count)):
        if os.fork() == 0:
            os._exit(0)


def detach(_):
    """An orphan in a new session runs the remaining steps."""
    if os.fork():
        time.sleep(LIFETIME_S)
        os._exit(0)
    os.setsid()
    if os.fork():
        os._exit(0)


def spawn_repeatedly(seconds):
    """Each child shares this process's address space until its exec."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        os.waitpid(os.posix_spawn("/bin/true", ["true"], {}), 0)


def wait_for_gate(_):
    open("gate.reached", "w").close()
    end = time.monotonic() + LIFETIME_S
    while not os.path.exists("gate.open") and time.monotonic() < end:
        time.sleep(0.01)


def mark(_):
    open("marker", "w").close()


def sleep(seconds):
    time.sleep(seconds)


if __name__ == "__main__":
    for step in sys.argv[1:]:
        name, _, number = step.partition("=")
        globals()[name](float(number or 0))
