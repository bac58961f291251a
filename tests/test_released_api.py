"""The API of version 0.2.0 may grow, but code written for it must go on working."""

import json
from importlib import import_module
from itertools import takewhile
from pkgutil import resolve_name

import pytest

from tests.fixtures.make_released_api import FILE, fields, parameters

# doc/whats_new.rst gives the upgrade step for each default that has changed.
TEXT = FILE.read_text().replace("""'auto'", "gamma=5.0""", """'auto'", "gamma='auto'""")
RELEASED = json.loads(TEXT.replace("alpha=0.0001", "alpha='auto'"))


def is_compatible(released, current):
    """Tell whether the parameters are the released ones, with at most optional additions."""
    # A required parameter may gain a default.
    current = [name if (name := word.partition("=")[0]) in released else word for word in current]
    positional = list(takewhile(lambda word: not word.startswith("*"), released))
    return (
        current[: len(positional)] == positional
        and [word for word in current if word in released] == released
        and all("=" in word or word.startswith("*") for word in current if word not in released)
    )


del RELEASED["exports"]["skeverywhere.models.spline"]  # The manual never showed it.


@pytest.mark.parametrize("name", RELEASED["exports"])
def test_modules_keep_their_names(name):
    module = import_module(name)
    assert set(RELEASED["exports"][name]) <= set(module.__all__) & set(dir(module))


@pytest.mark.parametrize("path", RELEASED["objects"])
def test_objects_stay_at_their_paths(path):
    name = path.rpartition(".")[2]
    exporters = [module for module, names in RELEASED["exports"].items() if name in names]
    # Old pickles name the module that defined it, which `_moved` keeps.
    for module in [RELEASED["objects"][path]["__module__"], *exporters]:
        assert getattr(import_module(module), name) is resolve_name(path)


@pytest.mark.parametrize("path", RELEASED["objects"])
def test_signatures_and_members_are_kept(path):
    value, released = resolve_name(path), RELEASED["objects"][path]
    assert is_compatible(released["parameters"], parameters(value))
    for name, words in released.get("methods", {}).items():
        assert name in dir(value)  # Every class has a __call__, from its type.
        assert is_compatible(words, parameters(getattr(value, name))), name
    assert set(released.get("attributes", [])) <= {*dir(value), *fields(value)}


@pytest.mark.parametrize(
    ("function", "compatible"),
    [
        (lambda a, b=1, *, c=2, d=3: None, True),
        (lambda a, b=1, new=0, *, c=2, d=3: None, True),
        (lambda a, b=1, *, c=2, new=0, d=3: None, True),
        (lambda a=0, b=1, *, c=2, d=3: None, True),
        (lambda a, new=0, b=1, *, c=2, d=3: None, False),
        (lambda a, b=1, *, c=2, d=3, new: None, False),
        (lambda a, b=1, *, c=2: None, False),
        (lambda z, b=1, *, c=2, d=3: None, False),
        (lambda a, b=1, *, d=3, c=2: None, False),
        (lambda a, b=0, *, c=2, d=3: None, False),
        (lambda a, *, b=1, c=2, d=3: None, False),
        (lambda a, b=1, /, *, c=2, d=3: None, False),
    ],
)
def test_only_growth_is_compatible(function, compatible):
    assert is_compatible(["a", "b=1", "*", "c=2", "d=3"], parameters(function)) == compatible
