"""Installing a released commit, and laying out the directory in which its scenario runs."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

CHECKOUT = Path(__file__).parents[3]
LATEST_RELEASE = "410e231"
FIXTURES = CHECKOUT / "tests/fixtures/v1"
MANIFEST_PATH = "tests/fixtures/formats.json"  # in a checkout
# Fingerprints are digests of absolute paths, so a fixture is valid only at the path it was made at.
FIXTURE_ROOT = Path("/tmp/corral-fixture")

_ENTER_NAMESPACES = """
mkdir -p "$2" && mount --bind "$1" "$2" || exit
echo "$3" >"$2/boot_id" && mount --bind "$2/boot_id" /proc/sys/kernel/random/boot_id || exit
"$4" -I -S -c "$5" || exit
shift 5
"$@"
exit  # not `exec`: this shell is pid 1, and reaps orphans
"""
# SIOCSIFFLAGS with IFF_UP, which needs no iproute2.
_START_LOOPBACK = (
    "import fcntl, socket, struct; "
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1))"
)


def install_release(commit: str, directory: Path, extras: str = "") -> Path:
    """Export `commit` to `directory`/source, install it, and return the venv's interpreter."""
    archive = subprocess.check_output(["git", "-C", CHECKOUT, "archive", commit])
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(directory / "source")
    subprocess.run([sys.executable, "-m", "venv", directory / "venv"], check=True)
    python = directory / "venv/bin/python"
    install_source(python, directory / "source", extras)
    return python


def install_source(python: Path, source: Path, extras: str = "") -> None:
    pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    constraint = ["--constraint", source / "requirements.lock"]
    subprocess.run([*pip, *constraint, f"{source}{extras}"], check=True)


def install_agents(root: Path) -> None:
    """The mock agents come from the release's source, so they match its provider adapters."""
    source = root / "source"
    (root / "bin").mkdir(parents=True)
    shutil.copy(source / "tests/support/scripted_agent.py", root / "bin")
    shutil.copy(Path(__file__).with_name("playback_agent.py"), root / "bin")
    for provider in ("claude", "codex"):
        (recording,) = source.glob(f"tests/*/frames/{provider}/permission.jsonl")
        shutil.copy(recording, root / f"bin/{provider}.jsonl")
    link_python(root)


def link_python(root: Path) -> None:
    (root / "bin/python3").symlink_to(Path(sys.executable).resolve())


def extract_fixture(fixtures: Path, root: Path) -> Path:
    with tarfile.open(fixtures / "state.tar.xz") as tar:
        tar.extractall(root, filter="tar")  # the default filter drops the modes of directories
    link_python(root)
    return root


def build_clean_command(root: Path, *command: object) -> list[str]:
    """Callers' environments are stored, so `command` inherits no variable."""
    variables = [f"PATH={root}/bin:/usr/bin:/bin", f"HOME={root}/user", "LANG=C.UTF-8"]
    return ["env", "-i", *variables, *map(str, command)]


def build_isolated_command(directory: Path, boot_id: str, *command: object) -> list[str]:
    """Run `command` with `directory` at FIXTURE_ROOT, and with private pids and network.

    The pids and the TCP port in a fixture then refer to nothing else on the machine. When `command`
    exits, the kernel kills all other processes in the namespace.
    """
    unshare = ["unshare", "--mount", "--net", "--pid", "--mount-proc", "--kill-child"]
    unshare += ["--map-root-user"] if os.geteuid() else []
    arguments = [directory, FIXTURE_ROOT, boot_id, sys.executable, _START_LOOPBACK]
    inner_command = build_clean_command(FIXTURE_ROOT, "CORRAL_CGROUP=off", *command)
    return [*unshare, "sh", "-c", _ENTER_NAMESPACES, "sh", *map(str, arguments), *inner_command]
