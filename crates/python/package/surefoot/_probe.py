"""Lets drivers be probed in child processes: bare interpreters that load only the native module."""

import logging
import sys

from . import _native

_CHILD = """\
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec
loader = ExtensionFileLoader("surefoot._native", sys.argv[1])
module = loader.create_module(ModuleSpec(loader.name, loader, origin=loader.path))
loader.exec_module(module)
module.serve_probes()
"""


def interpreter() -> str | None:
    """The program that runs Python code, unless this is a frozen or an embedding application."""
    return None if getattr(sys, "frozen", False) else sys.executable or None


def isolate() -> None:
    if program := interpreter():
        _native.set_probe_command(program, ["-I", "-S", "-c", _CHILD, _native.__file__])
    elif getattr(sys, "frozen", False):
        # The application is its own probe, which goes no further than this import.
        _native.serve_probes()
    else:
        logging.getLogger("surefoot").warning(
            "drivers are probed in this process, so one that crashes will end it: sys.executable is not set."
        )
