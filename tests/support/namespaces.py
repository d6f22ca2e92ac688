"""Private mount and pid namespaces for the commands of a ScratchHome."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import corral

IS_ROOT = os.geteuid() == 0
UNUSED_ID = 54321


class Namespace:
    """Makes all commands of `home` run in the namespace. `__exit__` stops their daemon."""

    def __init__(self, home, has_pid_namespace=False):
        self._home, self._original_command = home, home.command
        unshare = ["unshare", "--mount", *([] if IS_ROOT else ["--map-root-user"])]
        unshare += ["--pid", "--fork", "--mount-proc"] if has_pid_namespace else []
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._holder_process = subprocess.Popen([*unshare, "sh", "-c", "echo; cat; exit"], **pipes)
        assert self._holder_process.stdout.readline(), (
            "This test needs permission to create namespaces."
        )
        self._nsenter = ["nsenter", f"--target={self._holder_process.pid}", "--mount"]
        self._nsenter += [] if IS_ROOT else ["--user", "--preserve-credentials"]
        self._nsenter += (
            [f"--pid=/proc/{self._holder_process.pid}/ns/pid_for_children"]
            if has_pid_namespace
            else []
        )
        self._nsenter += ["env", f"--chdir={home.work}"]
        home.command = [*self._nsenter, *home.command]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._holder_process:
            self._home.cli("daemon", "stop")
        self._home.command = self._original_command

    def run_shell(self, script, *arguments):
        command = [*self._nsenter, "sh", "-ec", script, "sh", *map(str, arguments)]
        return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout

    def drop_root(self):
        """Change the home's owner to UNUSED_ID, and run its commands as that user."""
        self._expose_required_paths()
        self.run_shell(f'chown -R {UNUSED_ID}:{UNUSED_ID} "$1"', self._home.root)
        setpriv = ["setpriv", f"--reuid={UNUSED_ID}", f"--regid={UNUSED_ID}", "--clear-groups"]
        self._home.command = [*self._nsenter, *setpriv, *self._original_command]

    def _expose_required_paths(self):
        """Mount a tmpfs over each private ancestor, and bind only the required entries into it."""
        package = Path(corral.__file__).parent
        code_paths = [
            sys.executable,
            sys.prefix,
            sys.base_prefix,
            package,
            package / "actors",
            __file__,
        ]
        required_paths = {
            self._home.root,
            *map(Path, code_paths),
            *(Path(path).resolve() for path in code_paths),
        }
        paths = required_paths.union(*(path.parents for path in required_paths)) - {Path("/")}
        for directory in sorted({path.parent for path in paths}):
            if not directory.stat().st_mode & 0o001:
                names = shlex.join(path.name for path in paths if path.parent == directory)
                self.run_shell(
                    'cd "$1"; mount -t tmpfs -o mode=755 open "$1"\n'
                    f'for name in {names}; do mkdir "$1/$name"\n'
                    'mount --no-canonicalize --rbind "./$name" "$1/$name"; done',
                    directory,
                )
