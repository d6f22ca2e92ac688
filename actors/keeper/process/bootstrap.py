"""Starts the fork server without running the `__init__` of its parent packages."""

import os
import sys
from types import ModuleType

if __name__ == "__main__":
    directory = os.path.dirname(__file__)
    for name in ("corral.actors.keeper", "corral.actors", "corral"):
        directory = os.path.dirname(directory)
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [directory]

    from corral.actors.keeper.process.server import serve

    serve(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
