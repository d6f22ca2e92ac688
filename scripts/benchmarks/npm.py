"""Installs the peers that npm distributes."""

import shutil
import subprocess
import sys
from functools import cache

from scripts.benchmarks.trial import CACHE_DIRECTORY


@cache
def install_cli(package: str, version: str) -> tuple[str, str]:
    """Return the command. It has Node's real path, since a version manager's shim adds latency."""
    if not (shutil.which("node") and shutil.which("npm")):
        sys.exit(f"{package} needs Node.js 26 and npm. Install them, or select other rows.")
    package_spec = f"{package}@{version}"
    directory = CACHE_DIRECTORY / package_spec
    if not (directory / "installed").exists():
        directory.mkdir(parents=True, exist_ok=True)
        quiet_flags = ["--no-audit", "--no-fund", "--loglevel=error"]
        subprocess.run(
            ["npm", "install", "--prefix", directory, *quiet_flags, package_spec],
            check=True,
            stdout=2,
        )
        (directory / "installed").touch()
    node = subprocess.check_output(["node", "-p", "process.execPath"], text=True).strip()
    return node, str(directory / "node_modules" / package / "dist/cli.js")
