"""The optional packages, imported only when they are needed."""

import importlib
import sys
from types import ModuleType


def require(module: str, caller: str, extra: str = "inspect", package: str = "") -> ModuleType:
    """Import an optional module, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise ImportError(
            f"{caller} needs {package}. Install it with `pip install {package}`, or install "
            f"skeverywhere with its extra, 'skeverywhere[{extra}]'."
        ) from error


def require_lightgbm() -> ModuleType:
    """Import LightGBM so that it can share a process with torch."""
    try:
        lightgbm = require("lightgbm", "Boosting", "boosting")
    except OSError as error:
        raise ImportError(
            "LightGBM is installed but does not load, most likely for lack of an OpenMP runtime. "
            "On macOS, run `brew install libomp`. On Linux, install libgomp (libgomp1 in Debian)."
        ) from error
    if sys.platform == "darwin":
        # Each brings its own OpenMP runtime there, and LightGBM's threads may crash in torch's.
        # Unlike the parameter num_threads, this cap also covers the loading of a model.
        lightgbm.basic._LIB.LGBM_SetMaxThreads(1)
    return lightgbm
