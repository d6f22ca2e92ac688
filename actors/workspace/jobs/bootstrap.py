"""The script that runs one job. Python compiles a script at each start, so keep it short."""

import os
import sys

lazy from corral.actors.workspace.jobs.dispatch import run_job

if __name__ == "__main__":
    # Empty modules replace the parent packages, so that their `__init__` does not run.
    directory = os.path.dirname(__file__)
    for package_name in ("corral.actors.workspace", "corral.actors", "corral"):
        directory = os.path.dirname(directory)
        sys.modules[package_name] = type(sys)(package_name)
        sys.modules[package_name].__path__ = [directory]
    run_job(*sys.argv[1:])
    os._exit(0)  # skips finalization: nothing is buffered, and an operation is waiting
