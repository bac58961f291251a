"""The optional packages, imported only when they are needed."""

import importlib
from types import ModuleType


def require(module: str, caller: str, extra: str = "inspect") -> ModuleType:
    """Import an optional module, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"{caller} needs {package}. Install it with `pip install {package}`, or install "
            f"skeverywhere with its extra, 'skeverywhere[{extra}]'."
        ) from error
