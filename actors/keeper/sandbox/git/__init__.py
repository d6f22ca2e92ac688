"""git in a sandbox, which can write nothing in the real git directory.

Each checkout has a private repository, which is mounted in the place of the real one and borrows
its objects. `transfer.synchronize` carries commits and staged changes between the two.

Jobs import this package, so all but `mounts` use only the standard library, and raise OSError.
"""

lazy from corral.actors.keeper.sandbox.git.layout import find_root
lazy from corral.actors.keeper.sandbox.git.mounts import build_mounts

__all__ = ["build_mounts", "find_root"]
