"""Ways of restating a problem that must leave its optimum alone. They need no oracle."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.strategies import GAMMAS, REWRITES, cases, plain_cases

SOFT_OR_HARD = GAMMAS | st.just(np.inf)


def assert_same_optimum(case, model, other):
    assert model.certificate_.status == other.certificate_.status == "optimal"
    assert other.certificate_.primal == case.approx(model.certificate_.primal, rel=1e-7)


@given(cases(), SOFT_OR_HARD)
def test_repeating_all_rows(case, gamma):
    """Wide data may become tall, and take another route through the solver."""
    rows = np.tile(np.arange(len(case.data[1])), 3)
    assert_same_optimum(case, case.fit(gamma), case.fit(gamma, rows=rows))


@given(cases(alpha=[0.0]), SOFT_OR_HARD, st.sampled_from([name for name in REWRITES if name]))
def test_a_redundant_or_rescaled_column_without_a_penalty(case, gamma, rewrite):
    assert_same_optimum(case, case.fit(gamma), replace(case, rewrite=rewrite).fit(gamma))


@given(
    cases(kinds=["squared", "absolute", "huber"], y_offset=[0.0]),
    SOFT_OR_HARD,
    st.sampled_from([1e3, 1e6, 1e9]),
)
def test_shifting_the_target(case, gamma, offset):
    shifted = replace(case, y_offset=offset)
    assert_same_optimum(shifted, case.fit(gamma), shifted.fit(gamma))


@given(cases(), SOFT_OR_HARD)
def test_dropping_the_bounds_that_are_slack(case, gamma):
    model = case.fit(gamma)
    slack = case.excesses(model)[None][0] < -1e-2 * case.scale
    assert_same_optimum(case, model, case.fit(gamma, np.where(slack, np.inf, model.tolerance_)))


@given(plain_cases(), GAMMAS)
def test_row_order_does_not_matter(case, gamma):
    order = np.random.default_rng(case.seed).permutation(case.shape[0])
    model, shuffled = case.fit(gamma), case.fit(gamma, rows=order)
    assert shuffled.certificate_.primal == pytest.approx(model.certificate_.primal, rel=2e-8)
    if case.kind in ("squared", "binary"):  # The other losses may have several minimisers.
        assert_allclose(shuffled.violation_, model.violation_[order], atol=1e-2 * case.scale)
        clear = np.abs(case.excesses(model)[None][0][order]) > 2e-2 * case.scale
        assert_allclose(shuffled.dual_coef_[clear], model.dual_coef_[order][clear], rtol=1e-9)
