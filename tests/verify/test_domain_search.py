import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from sklearn.base import clone

from skeverywhere._core.link import IDENTITY, LOGIT
from skeverywhere._core.verdict import Verdict
from skeverywhere._forms.base import Scope
from skeverywhere._forms.claim import Attempt, Claim
from skeverywhere._table.domain import Domain
from skeverywhere._verify.judge import Subject, judge
from skeverywhere._verify.response import Response
from skeverywhere._verify.search import search, stencils_at
from skeverywhere.box import Box
from skeverywhere.requirements import Bounded, Concave, Convex, Decreasing, Increasing, Slope

MIXED = Box({0: (-1, 2), 1: {0, 1, 5, 6}, 2: {3, None}, 3: (1e9, 1e9 + 1), 4: (7, 7)})


def cube(n_axes, low=0.0):
    return Domain.of(np.repeat([[low], [low + 1]], n_axes, axis=1))


def claim(order, axis=0, sign=1.0, limit=0.0):
    return Claim(np.array([sign]), axis if order else None, order, limit)


def run(f, domain, claimed, budget=5000, seed=0, starts=None):
    return search(lambda x: f(x)[:, None], domain, claimed, budget, rng(seed), starts)


def rng(seed=0):
    return np.random.default_rng(seed)


@pytest.mark.parametrize("budget", [0, 2, 40, 300, 501, 5000])
@pytest.mark.parametrize(("order", "axis"), [(0, 0), (1, 0), (2, 0), (1, 1), (2, 1), (2, 3)])
def test_a_search_keeps_to_the_domain_and_the_budget(order, axis, budget):
    seen = []

    def f(x):
        seen.append(len(x))
        assert MIXED.contains(x).all()
        return np.sin(3 * x[:, 0] + x[:, 1]) + np.isnan(x[:, 2]) + (x[:, 3] - 1e9) ** 3

    starts = np.array([[9, 2.4, 0, 0, 0], [np.nan] * 5, [2, 6, 3, 1e9 + 1, 7]])
    found = run(f, MIXED._to_domain(5), claim(order, axis), budget, starts=starts)
    assert 0.8 * budget - 3 <= sum(seen) == found.n_evaluations <= budget
    assert len(seen) <= (1 if budget <= 500 else 15)
    assert (np.diff(found.values) <= 0).all()
    for stencil, value in zip(found.stencils, found.values, strict=True):
        nodes = stencil[:, axis] - stencil[0, axis]
        assert (np.diff(nodes) > 0).all()
        others = np.delete(stencil, axis, axis=1)
        np.testing.assert_array_equal(others, others[[0] * (order + 1)])
        slopes = np.diff(f(stencil)) / np.diff(nodes)
        expected = [f(stencil), slopes, 2 * np.diff(slopes) / (nodes[-1] or 1)][order]
        assert value == pytest.approx(expected[0], rel=1e-4, abs=1e-4)


@pytest.mark.parametrize(("order", "peak"), [(0, 1), (1, 7), (2, 49)])
def test_it_reaches_a_smooth_maximum_inside_the_box(order, peak):
    def f(x):
        return np.sin(7 * x[:, 0]) * np.exp(-5 * ((x[:, 1:] - 0.3) ** 2).sum(axis=1))

    assert run(f, cube(4), claim(order)).values[0] == pytest.approx(peak, rel=5e-3)


def test_it_reports_each_of_several_maxima():
    found = run(lambda x: np.sin(10 * np.pi * x[:, 0]), cube(1), claim(0))
    peaks = found.stencils[found.values > 0.999, 0, 0]
    assert np.sort(peaks) == pytest.approx([0.05, 0.25, 0.45, 0.65, 0.85], abs=2e-3)


def test_it_finds_one_corner_one_level_and_a_missing_value():
    corner = np.arange(9) % 2
    assert run(lambda x: 1.0 * (x == corner).all(axis=1), cube(9), claim(0)).refutes[0]

    def f(x):
        return x[:, 0] * ((x[:, 1] == 5) & np.isnan(x[:, 2]))

    assert run(f, MIXED._to_domain(5), claim(1)).refutes[0]


def test_it_nears_the_best_corner_of_200_columns():
    w = rng(1).normal(size=200)
    assert run(lambda x: (x - 0.5) @ w, cube(200), claim(0)).values[0] > 0.9 * np.abs(w).sum() / 2


@pytest.mark.parametrize("seed", range(4))
def test_it_finds_a_small_drop_on_a_steep_rise(seed):
    def f(x):
        return x[:, 0] - 0.003 * (x[:, 0] > 0.6137) * (x[:, 1] > 0.5)

    assert run(f, cube(3), claim(1, sign=-1), seed=seed).refutes[0]


@pytest.mark.parametrize("centre", [0.0, 0.37, 1.0])
@pytest.mark.parametrize("miss", [0, 6e-7])
@pytest.mark.parametrize("order", [0, 1, 2])
def test_a_start_leads_to_a_violation_that_no_search_would_find(order, miss, centre):
    spot = np.array([abs(centre - miss), 0.2 + miss / 2, 0.9])

    def f(x):
        bump = np.maximum(1 - ((x - spot) ** 2).sum(axis=1) / 4e-7**2, 0)
        return -1 - x[:, 0] - x[:, 0] ** 2 + (-5 if spot[0] == 0 and order else 5) * bump

    assert not run(f, cube(3), claim(order), 1000).refutes.any()
    starts = np.vstack([[centre, 0.2, 0.9], rng().random((500, 3))])
    assert run(f, cube(3), claim(order), starts=starts).refutes.any()


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    ("low", "f"),
    [
        (0, lambda x: x @ np.array([0.3, 0.7]) + 1e6),
        (1e9, lambda x: 0.3 * (x[:, 0] - x[:, 1])),  # The digits of a product with @ vary by CPU.
        (0, lambda x: x.astype("f4") @ np.float32([0.3, 0.7])),
        (100, lambda x: x.astype("f4") @ np.float32([0.3, -0.3])),
        (0, lambda x: (x.astype("f4") @ np.float32([3, 0.7])).astype(float) * 0.1),
        (0, lambda x: (0.3 * x[:, 0] + 1e7) - 1e7 + np.pi),
    ],
)
def test_rounding_refutes_nothing_and_hides_no_plain_failure(low, f, order):
    limit, starts = 0.3 * (order == 1), rng().random((9, 2)) + low
    assert not run(f, cube(2, low), claim(order, limit=limit), starts=starts).refutes.any()
    assert run(f, cube(2, low), claim(order, limit=limit - 0.05), starts=starts).refutes.any()


def test_large_outputs_elsewhere_do_not_excuse_a_broken_bound():
    def f(x):
        return np.float32(1e9 * x[:, 0] - 1)

    assert run(f, cube(1), claim(0, sign=-1)).refutes[0]


def test_stencils_stay_inside():
    domain, points = MIXED._to_domain(5), np.array([[-1, 6, 3, 1e9, 7], [0.5, 1, 3, 1e9, 7]])
    along = stencils_at(domain, claim(2), points, 0.1)[:, :, 0]
    np.testing.assert_allclose(along, [[-1, -0.85, -0.7], [0.35, 0.5, 0.65]])
    assert stencils_at(domain, claim(1, 1), points, 0.1)[:, :, 1].tolist() == [[5, 6], [1, 5]]


def test_a_model_that_gives_nan_is_refused():
    with pytest.raises(ValueError, match="NaN or infinity in the domain"):
        run(lambda x: np.where(x[:, 0] > 0.5, np.nan, 0), cube(1), claim(0))


def response(labels, n_outputs=1):
    return Response(n_outputs, LOGIT if len(labels) == 2 else IDENTITY, labels)


def stated(requirement, labels=(), n_outputs=1):
    X = pd.DataFrame({"x": [0, 1], "flag": [True, False], "fixed": [1, 1], "text": ["a", "b"]})
    claims = [
        p.claim for p in clone(requirement)._probes(Domain.of(X), response(labels, n_outputs))
    ]
    return [(c.weights.tolist(), c.axis, c.order, c.limit) for c in claims]


def test_requirements_become_claims():
    assert stated(Increasing("x")) == [([-1], 0, 1, 0)]
    assert stated(Increasing("flag", label="no"), ["no", "yes"]) == [([1], 1, 1, 0)]
    assert stated(Concave(0), (), 2) == [([1, 0], 0, 2, 0), ([0, 1], 0, 2, 0)]
    assert stated(Slope("x", 1, 3)) == [([-1], 0, 1, -1), ([1], 0, 1, 3)]
    rivals = [([-1, 1, 0], 0, 1, 0), ([0, 1, -1], 0, 1, 0)]
    assert stated(Decreasing("x", label=5), [4, 5, 6], 3) == rivals
    assert stated(Increasing("fixed")) == stated(Convex("flag")) == []
    assert stated(Bounded(0, 1), [0, 1]) == []


@pytest.mark.parametrize(
    ("requirement", "labels", "message"),
    [
        (Increasing("text"), [], "ordered categorical"),
        (Increasing("y"), [], "no column 'y'"),
        (Increasing("x", label=1), [], "takes no label"),
        (Increasing("x"), [0, 1, 2], "pass label="),
        (Increasing("fixed", label=7), [0, 1], "pass label="),
        (Slope("x"), [], "needs lower, upper or both"),
        (Slope("x", 2, 1), [], "above upper"),
        (Bounded(np.nan), [], "finite number"),
        (Bounded(np.inf), [], "finite number"),
        (Bounded(upper=50), [0, 1], "from 0 to 1"),
        (Bounded(1), [0, 1], "no room"),
        (Bounded(0.5, 0.5), [0, 1], "no room"),
        (Bounded(0.1, label=1), [0, 1, 2], "verify"),
    ],
)
def test_bad_requirements_are_refused(requirement, labels, message):
    with pytest.raises(ValueError, match=message):
        stated(requirement, labels, 3 if len(labels) > 2 else 1)


def test_a_probability_at_its_logit_limit_complies():
    tails = 10 ** rng().uniform(-12, -0.3, 25)
    for p in [*tails, *(1 - tails), 1e-200, 0.5]:
        low, high = -stated(Bounded(p), [0, 1])[0][3], stated(Bounded(None, p), [0, 1])[0][3]
        logits = torch.tensor([low, high], dtype=torch.float64)
        for at_low, at_high in (expit([low, high]), torch.nn.functional.logsigmoid(logits).exp()):
            assert p * (1 - 1e-11) <= at_high <= p <= at_low <= p * (1 + 1e-11)


def judged(requirement, f, proved, labels=(), suspects=(), budget=4000):
    def prove(form, claim):
        return Attempt(proved(claim), np.array(suspects), "Too many columns.")

    prover = SimpleNamespace(
        scope=Scope(None, None), prove=prove, reach=lambda form, claim: "domain"
    )
    subject = Subject(lambda x: f(x)[:, None], None, prover)
    return judge(requirement._probes(cube(2), response(labels)), subject, budget, rng())


def test_only_a_proof_of_every_claim_proves():
    verdict, founds = judged(Slope(0, -1, 9), lambda x: x[:, 0] ** 2, lambda claim: True)
    assert repr(verdict) == "proved on the whole domain"
    assert verdict.worst == pytest.approx(0, abs=1e-3)
    assert verdict.n_evaluations <= 600
    verdict, founds = judged(Slope(0, -9, 3), lambda x: x[:, 0] ** 2, lambda c: c.weights[0] > 0)
    assert (verdict.status, verdict.reason) == ("searched", "Too many columns.")
    assert verdict.worst == pytest.approx(2, abs=1e-3)
    assert founds[1].n_evaluations <= 300 < founds[0].n_evaluations < verdict.n_evaluations <= 4000


def test_a_suspect_or_a_wrong_proof_is_refuted_in_the_users_units():
    def f(x):
        return 3.0 * (np.abs(x - 0.4).max(axis=1) < 1e-9)

    verdict, _ = judged(Bounded(upper=0.9), f, lambda claim: False, [0, 1], [[0.4, 0.4]])
    assert repr(verdict) == "refuted: the probability of class 1 is 0.952574 at one row, above 0.9"
    assert verdict.worst == pytest.approx(expit(3))
    assert verdict == pickle.loads(pickle.dumps(verdict))
    assert judged(Increasing(0), lambda x: -x[:, 0], lambda claim: True)[0].status == "refuted"


def test_a_failure_that_does_not_repeat_refutes_nothing():
    def f(x):
        return -x[:, 0] * (len(x) > 3)

    assert judged(Increasing(0), f, lambda claim: False)[0].status == "searched"


def test_html_escapes_users_text():
    page = Verdict("refuted", pd.DataFrame({"<i>": ["<u>"]}), 0.0, 1, "<b>")._repr_html_()
    assert not any(tag in page for tag in ("<i>", "<u>", "<b>"))
