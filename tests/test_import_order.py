"""Imports point one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "skeverywhere"
# A part of the package imports from itself, and from the lines above its own.
LAYERS = [
    ["exceptions"],
    ["_table"],
    ["_core"],
    ["_forms", "losses", "nn"],
    ["_models"],
    ["_readers"],
    ["_verify"],
    ["box", "tolerances", "transforms"],
    ["constraints", "objectives", "requirements"],
    ["_repair", "_solvers"],
    ["_fitting"],
    ["_impose"],
    ["_estimators"],
    ["approximation", "metrics", "verification"],
    ["export", "model_selection", "repairing"],
    ["inspection"],
    ["_risk"],
    ["_moved"],
    ["__init__"],
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
TREES = {
    path.relative_to(PACKAGE).with_suffix("").parts: ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted(PACKAGE.rglob("*.py"))
}


def imported_names(module):
    """Yield the dotted name of everything that a module imports, inside its functions too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{'.'.join(module)} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def own_imports(module):
    """Yield the modules of the package that a module imports."""
    for top, *name in imported_names(module):
        if top == "skeverywhere":
            guesses = [name, [*name, "__init__"], name[:-1], [*name[:-1], "__init__"]]
            yield next(guess for guess in map(tuple, guesses) if guess in TREES)


def test_every_part_has_a_layer():
    assert {module[0] for module in TREES} == LEVEL.keys()


@pytest.mark.parametrize("part", LEVEL)
def test_a_part_imports_only_from_the_layers_above_it(part):
    upward = [
        (module, other)
        for module in TREES
        for other in own_imports(module)
        if module[0] == part != other[0] and LEVEL[other[0]] >= LEVEL[part]
    ]
    assert not upward


def test_there_is_no_cycle_inside_a_part():
    order = TopologicalSorter({module: set(own_imports(module)) for module in TREES})
    assert set(order.static_order()) == TREES.keys()


def test_private_names_of_scikit_learn_have_one_home():
    documented = {"_safe_indexing"}
    homes = {
        module
        for module in TREES
        for top, *name in imported_names(module)
        if top == "sklearn" and any(p.startswith("_") and p not in documented for p in name)
    }
    assert homes == {("_core", "sklearn_private")}
