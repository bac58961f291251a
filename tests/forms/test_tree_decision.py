"""Decisions on sums of trees, against brute force on a grid that has a point in every cell."""

from itertools import product

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skeverywhere._forms.base import LATE, Scope
from skeverywhere._forms.claim import Claim, Indifference
from skeverywhere._forms.decision import leaves, search
from skeverywhere._forms.trees import LEAF, Tree, TreeEnsemble
from skeverywhere._readers.preprocessor import read
from skeverywhere._table.domain import Axis, Domain

ONE, EPS32 = np.ones(1), float(np.finfo(np.float32).eps)
HALVES = np.arange(0, 4.1, 0.5).tolist()
DOMAIN = Domain(
    (
        Axis(0, 0.0, 4.0),
        Axis(1, 0.0, 4.0, missing=True),
        Axis(2, 0.0, 5.0, levels=(0.0, 1.0, 2.0, 3.0, 4.0, 5.0)),
        Axis(3, 0.0, 4.0, levels=(0.0, 1.0, 4.0), missing=True),
        Axis(4, 0.0, 4.0),
    )
)
VALUES = [[*(axis.levels or HALVES), *[np.nan] * axis.missing] for axis in DOMAIN.axes]
GRID = np.array(list(product(*VALUES)))
WHOLE = np.flatnonzero((GRID % 1 == 0).all(axis=1))
seeded = settings(max_examples=15, derandomize=True, deadline=None, phases=[Phase.generate])
seeds = st.integers(0, 10**6)


def tree_of(shape, output=0):
    """Make a tree of nested tuples (input, threshold or labels, missing_left, left, right)."""
    nodes, records, categories = [shape], [], {}
    for i, node in enumerate(nodes):
        if not isinstance(node, tuple):
            records.append((LEAF, 0.0, False, i, i, float(node)))
            continue
        feature, test, missing_left, *children = node
        if isinstance(test, list):
            categories[i], test = test, 0.0
        records.append((feature, float(test), missing_left, len(nodes), len(nodes) + 1, 0.0))
        nodes += children
    feature, threshold, *others = map(np.array, zip(*records, strict=True))
    return Tree(output, feature, threshold, categories, *others)


class Model:
    """Random trees behind random steps. They split at whole numbers of the raw columns."""

    def __init__(self, seed, n_outputs=1, steps=None):
        rng = self.rng = np.random.default_rng(seed)
        self.has_steps = rng.random() < 0.4 if steps is None else steps
        scaler = StandardScaler()
        parts = make_column_transformer(
            (scaler, [0, 1]), (OneHotEncoder(), [2]), remainder="passthrough", sparse_threshold=0
        )
        self.steps = [parts.fit(GRID)] * self.has_steps
        self.readout = read(self.steps, DOMAIN, DOMAIN.rows)
        self.inputs = self.readout.exactly(GRID)
        self.is_whole = rng.random() < 0.3  # Then there are many ties.
        depth, count = rng.integers(1, 6), rng.integers(1, 25)
        trees = [tree_of(self._shape(depth), k % n_outputs) for k in range(count)]
        blanks = {4: (2.0, 2.0)} if rng.random() < 0.3 and not self.has_steps else {}
        self.form = TreeEnsemble(trees, self.inputs.shape[1], n_outputs, blanks=blanks)
        self.scope = Scope(self.readout, DOMAIN, deadline=np.inf)

    def _shape(self, depth):
        rng = self.rng
        if not depth or rng.random() < 0.1:
            return rng.integers(-3, 4) if self.is_whole else rng.normal()
        i = rng.integers(self.inputs.shape[1])
        test = self.inputs[rng.choice(WHOLE), i]
        if i == 2 and not self.has_steps:
            test = np.flatnonzero(rng.random(6) < 0.5).tolist()
        return i, test, rng.random() < 0.5, self._shape(depth - 1), self._shape(depth - 1)

    def __call__(self, points):
        return self.form.outputs(self.readout.exactly(points))

    def table(self, weights=ONE):
        return (self.form.outputs(self.inputs) @ weights).reshape(list(map(len, VALUES)))


def assert_inside(witnesses):
    for j, axis in enumerate(DOMAIN.axes):
        assert axis.contains(witnesses[..., j]).all()


@seeded
@given(seeds, st.sampled_from([1, -1]))
def test_the_range_is_exact(seed, sign):
    model = Model(seed)
    exact = model.table(sign * ONE).max()
    for limit in exact + 1e-9, exact - 1e-9, exact + 9, exact - 9:
        attempt = model.form.prove(Claim(sign * ONE, None, 0, limit), model.scope)
        assert (attempt.proved, attempt.refuted) == (limit > exact, limit < exact)
        assert exact <= attempt.bound <= exact + 1e-9
        assert sign * model(attempt.witnesses[0]).item() == pytest.approx(exact, abs=1e-9)
        assert_inside(attempt.witnesses)


@settings(seeded, max_examples=40)
@given(seeds, st.sampled_from([(0,), (1,), (2,), (3,), (4,), (2, 3), (0, 1, 3)]))
def test_the_effect_of_columns_is_exact(seed, axes):
    model, weights = Model(seed, n_outputs=3), np.array([1.0, 0.0, -1.0])
    exact = np.ptp(model.table(weights), axis=axes).max()
    for limit in exact + 1e-9, exact / 2:
        attempt = model.form.prove_indifference(Indifference(weights, axes, limit), model.scope)
        assert (attempt.proved, attempt.refuted) == (limit >= exact, limit < exact)
        assert exact - 1e-14 <= attempt.bound <= exact + 1e-9
        if exact:
            pair = attempt.witnesses[0]
            assert np.diff(model(pair) @ weights) == pytest.approx(exact, abs=1e-9)
            np.testing.assert_array_equal(*np.delete(pair, axes, axis=1))
            assert_inside(attempt.witnesses)


@settings(seeded, max_examples=40)
@given(seeds, st.sampled_from([0, 1, 4]), st.sampled_from([1e-6, -1e-6]))
def test_a_direction_is_decided_where_trees_cancel(seed, j, room):
    """Steps along the column are added that outweigh each rise, or just fail to."""
    model = Model(seed, steps=False)
    rises = np.diff(model.table().take(range(len(HALVES)), j), axis=j)
    rises = np.moveaxis(rises, j, 0).reshape(len(rises.swapaxes(0, j)), -1).max(axis=1)
    steps = [(j, k, True, 0, -rise - room) for k, rise in enumerate(rises[::2]) if rise > 0]
    model.form.trees.extend(map(tree_of, steps))
    holds = np.diff(model.table().take(range(len(HALVES)), j), axis=j).max() <= 0
    attempt = model.form.prove(Claim(ONE, j, 1, 0.0), model.scope)
    assert attempt.refuted == (not holds)
    # A tie at a step that is left may be one that rounding breaks.
    assert attempt.proved == holds or (holds and "rounding" in attempt.reason and 0 in rises[::2])
    for pair in attempt.witnesses if attempt.refuted else ():
        assert pair[0, j] < pair[1, j]
        np.testing.assert_array_equal(*np.delete(pair, j, axis=1))
        assert_inside(pair)
    assert holds or np.diff(model(attempt.witnesses[0])[:, 0]) > 0


@seeded
@given(seeds, st.sampled_from([2, 3]))
def test_a_slope_between_levels_is_decided(seed, j):
    model, levels = Model(seed), DOMAIN.axes[j].levels
    table = np.moveaxis(model.table(), j, -1)[..., : len(levels)]
    exact = (np.diff(table) / np.diff(levels)).max()
    above = model.form.prove(Claim(ONE, j, 1, exact + 1e-9), model.scope)
    assert above.proved and above.bound >= exact - 1e-14
    below = model.form.prove(Claim(ONE, j, 1, exact - 1e-9), model.scope)
    pair = below.witnesses[0]
    assert below.refuted and below.bound >= exact - 1e-14
    assert np.diff(model(pair)[:, 0]) / np.diff(pair[:, j]) == pytest.approx(exact, abs=1e-9)


@seeded
@given(seeds)
def test_a_search_without_room_or_pairs_is_exact_too(seed):
    model = Model(seed)
    exact = np.ptp(model.table(), axis=3).max()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(leaves, "MOST_PAIRS", 4)
        patch.setattr(search, "MOST_BYTES", 0)
        patch.setattr(search, "BATCH_WORK", 0)
        patch.setattr(search, "ASCENT_WORK", 0)
        attempt = model.form.prove_indifference(Indifference(ONE, (3,), 0.0), model.scope)
    assert attempt.bound == pytest.approx(exact, abs=1e-9)


@seeded
@given(seeds)
def test_a_proof_that_runs_out_of_time_keeps_both_bounds(seed):
    model = Model(seed)
    exact, model.scope.deadline = model.table().max(), -np.inf
    attempt = model.form.prove(Claim(ONE, None, 0, exact + 1e-9), model.scope)
    assert model(attempt.witnesses[0]).item() <= exact <= attempt.bound
    assert attempt.proved == (attempt.bound <= exact + 1e-9)
    assert attempt.proved or attempt.reason == LATE


def on_plain(shapes, claim, **options):
    scope = Scope(read([], DOMAIN, DOMAIN.rows), DOMAIN)
    return TreeEnsemble(list(map(tree_of, shapes)), 5, 1, **options).prove(claim, scope)


def test_labels_that_meet_in_pairs_have_no_cell_in_common():
    shapes = [(2, labels, False, 1, 0) for labels in ([0, 1], [1, 2], [0, 2])]
    attempt = on_plain(shapes, Claim(ONE, None, 0, 2.0))
    assert (attempt.proved, attempt.bound) == (True, 2.0)


def test_what_a_sum_in_float32_could_break_is_not_proved():
    """Both rows add up to 0.1 or nearly, but in float32 the second gets more."""
    shapes = [(0, 1, False, 0, 1000.3), 0.1, (0, 1, False, 0, -1000.3 - 1e-6)]
    assert np.float32(1000.3) + np.float32(0.1) + np.float32(-1000.3 - 1e-6) != np.float32(0.1)
    assert on_plain(shapes, Claim(ONE, 0, 1, 0.0)).proved
    single = on_plain(shapes, Claim(ONE, 0, 1, 0.0), eps=EPS32)
    assert not (single.proved or single.refuted) and "rounding" in single.reason


def test_rounding_does_not_count_where_no_leaf_changes():
    shapes = [(4, 2, False, (0, 1, False, 0, 0.3), 0.7), (4, 2, False, (0, 1, False, 0.4, 0), 0.9)]
    assert on_plain(shapes, Claim(ONE, 0, 1, 0.0), eps=EPS32).proved


def test_a_cell_of_one_number_is_reached():
    edge = np.nextafter(1.0, 2)
    attempt = on_plain([(0, 1, False, 0, (0, edge, False, 1, 0))], Claim(ONE, None, 0, 0.5))
    assert attempt.refuted and attempt.witnesses[0, 0, 0] == edge


@pytest.mark.parametrize(("threshold", "holds"), [(4, True), (0, False), (-1e-300, True)])
def test_an_interval_may_end_on_a_threshold(threshold, holds):
    assert on_plain([(0, threshold, False, 0, 1)], Claim(ONE, 0, 1, 0.0)).proved == holds


def test_an_interval_of_categories_is_refused():
    attempt = on_plain([(0, [1], False, 0, 1)], Claim(ONE, 0, 1, 0.0))
    assert not attempt.proved and "a set of values" in attempt.reason
