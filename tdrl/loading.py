"""Importing the heavy libraries sooner."""

import gc
import importlib
from types import ModuleType


def load(name: str) -> ModuleType:
    """Import a module without the garbage collector, whose passes over torch find nothing."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        if collecting:
            gc.enable()
