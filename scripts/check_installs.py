"""Install corral with pip, pipx and uv, from a wheel and from a git URL.

Each install must contain every file of the package, and pass the demo outside the checkout.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
CONSTRAINT_OPTION = f"--constraint={CHECKOUT / 'requirements.lock'}"
# Compiling the dependencies would dominate the run time.
PIP_OPTIONS = (CONSTRAINT_OPTION, "--no-compile")
INSTALLERS = ("pip", "pipx", "uv")
SOURCES = ("wheel", "git")
CONCURRENCY = 3  # the demo is mostly idle
COMMAND_TIMEOUT_S = 600


class InstallError(Exception):
    pass


@dataclass(frozen=True)
class Case:
    installer: str
    source: str

    def __str__(self) -> str:
        return f"{self.installer}, from {self.source}"


def run_command(*arguments: object, cwd: Path, **variables: object) -> str:
    argv = list(map(str, arguments))
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(
        argv,
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=COMMAND_TIMEOUT_S,
        check=False,
    )
    if result.returncode:
        raise InstallError(
            f"{' '.join(argv)} exited with {result.returncode}:\n{result.stdout}{result.stderr}"
        )
    return result.stdout.strip()


def list_files(package: Path) -> set[Path]:
    return {
        Path(directory, name).relative_to(package)
        for directory, _, names in os.walk(package, followlinks=True)
        for name in names
        if Path(directory).name
        != "__pycache__"  # an interrupted import leaves temporary files there
    }


class InstallChecker:
    """The installers and the package sources, in one scratch directory."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._tools_directory = root / "tools/bin"
        run_command(sys.executable, "-m", "venv", "tools", cwd=root)
        run_command(self._tools_directory / "pip", "install", "pipx", "uv", cwd=root)
        self._sources = {"wheel": self._build_wheel(), "git": self._create_git_source()}

    def check_install(self, case: Case) -> None:
        install_directory = Path(tempfile.mkdtemp(dir=self._root))
        program = self._install_package(case, install_directory)
        environment = program.resolve().parents[1]
        package = next(environment.glob("lib/*/site-packages/corral"))
        expected_files = list_files(CHECKOUT / "src/corral") | {Path("py.typed")}
        if differences := list_files(package) ^ expected_files:
            raise InstallError(
                f"{package} and src/corral differ in {sorted(map(str, differences))}."
            )
        run_command(sys.executable, "-m", "scripts.demo_steps", program, cwd=CHECKOUT)
        shutil.rmtree(install_directory)

    def _install_package(self, case: Case, install_directory: Path) -> Path:
        python, source = sys.executable, self._sources[case.source]
        tool, bin_directory = self._tools_directory / case.installer, install_directory / "bin"
        options = ("install", "--python", python, source)
        if case.installer == "pip":
            run_command(
                python, "-m", "venv", "--without-pip", install_directory, cwd=install_directory
            )
            run_command(
                tool,
                "--python",
                bin_directory / "python",
                "install",
                *PIP_OPTIONS,
                source,
                cwd=install_directory,
            )
        elif case.installer == "pipx":
            pipx_variables = {
                "PIPX_HOME": install_directory,
                "PIPX_BIN_DIR": bin_directory,
                "PIPX_MAN_DIR": install_directory,
            }
            pip_arguments = f"--pip-args={shlex.join(PIP_OPTIONS)}"
            run_command(
                tool,
                *options,
                pip_arguments,
                cwd=install_directory,
                PIPX_DEFAULT_BACKEND="pip",
                **pipx_variables,
            )
        else:
            run_command(
                tool,
                "tool",
                *options,
                CONSTRAINT_OPTION,
                cwd=install_directory,
                UV_TOOL_DIR=install_directory,
                UV_TOOL_BIN_DIR=bin_directory,
            )
        return bin_directory / "corral"

    def _build_wheel(self) -> str:
        """Build the wheel from the sdist, and return its path."""
        run_command(sys.executable, "-m", "build", "--outdir", "dist", CHECKOUT, cwd=self._root)
        return str(next(self._root.glob("dist/*.whl")))

    def _create_git_source(self) -> str:
        """Commit the working tree, uncommitted changes included, and return a URL for it."""
        repository = self._root / "corral.git"
        run_command("git", "init", "--bare", repository, cwd=self._root)
        git = ("git", "--git-dir", repository, "--work-tree", CHECKOUT)
        run_command(*git, "add", "--all", cwd=CHECKOUT)
        author = ("-c", "user.name=corral", "-c", "user.email=corral@localhost")
        run_command(
            *git, *author, "commit", "--no-gpg-sign", "--message=Install this", cwd=CHECKOUT
        )
        return f"git+{repository.as_uri()}"


def run_case(checker: InstallChecker, case: Case) -> bool:
    start_time = time.monotonic()
    try:
        checker.check_install(case)
    except (InstallError, subprocess.TimeoutExpired) as error:
        print(f"FAILED {case}\n{error}", flush=True)
        return False
    print(f"ok     {case} ({time.monotonic() - start_time:.0f} s)", flush=True)
    return True


def main() -> int:
    argparse.ArgumentParser("scripts/installs", description=__doc__).parse_args()
    cases = [Case(installer, source) for installer in INSTALLERS for source in SOURCES]
    with tempfile.TemporaryDirectory(prefix="corral-installs-") as root:
        try:
            checker = InstallChecker(Path(root))
        except InstallError as error:
            sys.exit(str(error))
        with ThreadPoolExecutor(CONCURRENCY) as pool:
            return int(not all(list(pool.map(lambda case: run_case(checker, case), cases))))


if __name__ == "__main__":
    sys.exit(main())
