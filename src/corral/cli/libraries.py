"""Imports the libraries that every command needs, without the parts that it does not use."""

import sys
from importlib import import_module

_MODULE_NAMES = ("msgspec.json", "msgspec.structs", "zmq")


def import_libraries() -> None:
    """Make these libraries' own imports lazy, such as those of `json`, `random` and `textwrap`.

    The mode applies to the whole process, so call this before any thread is started.
    """
    previous_mode = sys.get_lazy_imports()
    sys.set_lazy_imports("all")
    try:
        for name in _MODULE_NAMES:
            import_module(name)
    finally:
        sys.set_lazy_imports(previous_mode)
