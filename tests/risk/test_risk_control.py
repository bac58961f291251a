"""The promise on new rows, and the shifted model as every tool sees it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import skeverywhere as sk
from skeverywhere import PointwiseConstrainedRegressor as Regressor
from skeverywhere import RiskControlledRegressor as Controlled


def rows(n_rows=240, seed=0):
    """The noise grows with the first column."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n_rows, 2))
    return X, 1 + X.sum(axis=1) + (0.05 + X[:, 0] ** 3) * rng.normal(size=n_rows)


def controlled(tolerance=0.2, gamma=3.0, side="under", risk=0.1, **options):
    base = Regressor(tolerance, gamma, side=side, **options)
    return Controlled(base, risk=risk, confidence=0.9, random_state=0)


def seen_by(model, X, y):
    """Fit on rows that carry their position, and return the positions in each fit of a step."""
    seen = []

    class Recorder(FunctionTransformer):
        def fit(self, X, y=None):
            seen.append(X[:, -1].astype(int))
            return self

    model.set_params(estimator__preprocessor=Recorder(lambda X: X[:, :-1]))
    model.fit(np.c_[X, np.arange(len(y))], y)
    return seen


@pytest.mark.parametrize("side, sign", [("under", 1), ("over", -1)])
def test_few_fits_exceed_the_risk(side, sign):
    grid = np.stack(np.meshgrid(*[(np.arange(60) + 0.5) / 60] * 2), axis=-1).reshape(-1, 2)
    noise = stats.norm(0, 0.05 + grid[:, 0] ** 3)
    risks = []
    for seed in range(40):
        model = controlled(side=side).set_params(confidence=0.8, random_state=seed)
        safety = sign * (model.fit(*rows(150, seed)).predict(grid) - 1 - grid.sum(axis=1))
        risks.append(noise.sf(safety + 0.2).mean())
        assert model.bound_.upper_bound <= 0.1
    assert np.sum(np.array(risks) > 0.1) <= stats.binom.ppf(0.99, 40, 0.2)
    # The k-th largest of n errors is exceeded by k / (n + 1) of new rows, so no room is wasted.
    expected = (model.bound_.n_violated + 1) / (model.bound_.n_rows + 1)
    assert np.mean(risks) == pytest.approx(expected, rel=0.25)


def test_it_beats_a_shifted_ordinary_fit():
    (X, y), (X_new, y_new) = rows(3000), rows(3000, seed=1)
    ours, ordinary = (controlled(gamma=gamma, risk=0.02).fit(X, y) for gamma in ("auto", 0))
    errors = [np.mean((each.predict(X_new) - y_new) ** 2) for each in (ours, ordinary)]
    assert errors[0] < 0.75 * errors[1]


def test_the_rows_set_aside_give_the_shift_and_nothing_else():
    (X, y), model = rows(), controlled(gamma="auto")
    choice, final = seen_by(model, X, y)  # All the candidates share one preprocessing.
    aside = np.setdiff1d(np.arange(len(y)), final)
    assert set(choice) < set(final) and len(aside) == model.bound_.n_rows
    table = np.c_[X, np.arange(len(y))]
    limit = sk.error_bound(model.estimator_, table[aside], y[aside], 0.9, 0.9)
    assert model.shift_ == pytest.approx(limit - 0.2)
    assert model.bound_ == sk.violation_bound(model, table[aside], y[aside], 0.9)

    y[aside] += 5
    table[aside, 1] *= 3
    other = clone(model).fit(table, y)
    assert_array_equal(other.estimator_.coef_, model.estimator_.coef_)
    assert other.shift_ > model.shift_


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model": sk.Spline(3)},
        {"model": sk.Boosting(5, 0.5)},
        {"model": sk.MLP(4), "solver": sk.Adam(0.1, finish=0), "max_iter": 5},
        {"model": Ridge(), "max_iter": 2},
        {"loss": "absolute_error"},
    ],
    ids=["linear", "spline", "boosting", "mlp", "wrapped", "absolute"],
)
def test_every_kind_of_model_moves_by_the_shift(options):
    X, y = rows()
    model = controlled(gamma=0.5, **options).fit(X, y)
    assert model.shift_ > 0
    assert_allclose(model.predict(X), model.estimator_.predict(X) + model.shift_)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


@pytest.mark.parametrize("side", ["under", "over"])
def test_a_log_link_is_shifted_in_logs(side):
    X, y = rows()
    y = np.random.default_rng(0).poisson(np.exp(X.sum(axis=1)))
    model = controlled(0.5, 0, side, loss="poisson").fit(X, y)
    assert_allclose(model.predict(X), model.estimator_.predict(X) * np.exp(model.shift_))
    assert 0.05 < model.bound_.upper_bound <= 0.1
    assert model.bound_.n_violated == 4 and model.shift_ != 0


@pytest.mark.parametrize("scale, offset", [(1e-8, 0), (1e9, 0), (1, 1e9)])
def test_rows_that_tie_at_the_shift_do_not_miss(scale, offset):
    X = np.arange(240)[:, None] % 2
    y = scale * 0.1 * (X[:, 0] + np.arange(240) % 3)
    model = controlled(0.0, 0).fit(X + offset, y)
    assert (model.predict(X + offset) >= y).mean() >= 5 / 6
    assert model.bound_.violation_rate < model.bound_.upper_bound <= 0.1


def test_a_hard_bound_stays_hard():
    model = controlled(gamma=np.inf).fit(*rows())
    assert model.certificate_.feasible and model.estimator_.tolerance_ == 0.2


def test_a_loose_tolerance_gives_the_ordinary_fit():
    model = controlled(100.0, "auto").fit(*rows())
    assert (model.shift_, model.estimator_.gamma_, model.bound_.n_violated) == (0, 0, 0)


@pytest.mark.parametrize("kind", ["linear", sk.Spline(3), sk.Boosting(5, 0.5)], ids=str)
def test_requirements_hold_after_the_shift(kind):
    X, y = rows()
    asked = {"cap": sk.Bounded(0, 3.1), "up": sk.Increasing(0)}
    model = controlled(gamma=0, model=kind, constraints=asked, risk=0.15).fit(X, y)
    assert model.estimator_.predict(X).max() + model.shift_ > 3.1 >= model.predict(9 * X).max()
    for name, requirement in asked.items():
        assert sk.verify(model, requirement).status == "proved"
        assert model.certificate_.verdicts[name].status == "proved"
    assert model.certificate_.verdicts["cap"].worst == 3.1


@pytest.mark.parametrize(
    "constraints, message",
    [
        ({"cap": sk.Bounded(upper=2.0)}, "beyond what Bounded lets"),
        ({"cap": sk.Bounded(upper=3.1), "steep": sk.Slope(1, 0.5)}, r"breaks .*\['steep'\]"),
        ({"pin": sk.RequiredCases([[0.0, 0.0]], [1.0], 0.01)}, r"breaks .*\['pin'\]"),
    ],
)
@pytest.mark.filterwarnings("ignore:The hard constraints have flattened")
def test_a_shift_that_would_break_a_requirement_is_refused(constraints, message):
    model = controlled(gamma=0, constraints=constraints, risk=0.15)
    with pytest.raises(ValueError, match=message):
        model.fit(*rows())
    assert not hasattr(model, "shift_")


def test_the_certificate_is_about_the_shifted_model():
    (X, y), model = rows(), controlled()
    _, final = seen_by(model, X, y)
    table, certificate = np.c_[X, np.arange(len(y))], model.certificate_
    excess = (y - model.predict(table))[final] - 0.2
    assert model.estimator_.certificate_.status == "optimal"
    assert certificate.status == "local" and np.isnan(certificate.gap)
    assert certificate.n_violated == np.sum(excess > 0)
    assert certificate.max_violation == pytest.approx(excess.max())
    assert str(model.bound_) in str(certificate)
    with pytest.raises(ValueError, match="no multipliers"):
        sk.inspection.sensitivity(model, 0.1)


def test_a_raw_frame_is_audited_with_the_shift():
    X, y = rows()
    frame = pd.DataFrame(X, columns=["a", "b"], index=np.arange(240)[::-1])
    frame["c"] = ["x", "y", None] * 80
    model = controlled(model=sk.Spline(3), constraints={"up": sk.Increasing("b")}).fit(frame, y)
    assert model.feature_names_in_.tolist() == ["a", "b", "c"]
    report = sk.audit(model, frame, y)
    assert report.to_frame().loc["up", "verdict"] == "proved"
    assert f"{np.sum(y - model.predict(frame) > 0.2)} of 240" in str(report)


def test_a_pipeline_is_verified_and_exported_with_the_shift():
    X, y = rows()
    pipeline = make_pipeline(StandardScaler(), controlled(gamma=0)).fit(X, y)
    top, shift = pipeline.predict([[1, 1]])[0], pipeline[-1].shift_
    box = sk.Box({0: (0, 1), 1: (0, 1)})
    assert sk.verify(pipeline, sk.Bounded(upper=top + shift / 2), box).status == "proved"
    assert sk.verify(pipeline, sk.Bounded(upper=top - shift / 2), box).status == "refuted"
    model = controlled(gamma=0, domain=box, constraints={"up": sk.Increasing(1)}).fit(X, y)
    assert sk.export_c(model) == sk.export_c(model.shifted_estimator_)
    assert sk.export_c(model) != sk.export_c(model.estimator_)


def test_too_few_rows_are_told_how_many_it_takes():
    model = Controlled(Regressor(0.2, 0, side="under"))
    with pytest.raises(ValueError, match="at least 598 rows: 299 to set the shift"):
        model.fit(*rows(597))
    assert model.fit(*rows(598)).bound_.n_rows == 299


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"estimator__side": "both"}, ValueError, "error_bound.*MAPIE"),
        ({"estimator__tolerance": "auto"}, ValueError, "must be a number"),
        ({"estimator__tolerance": np.inf}, ValueError, "finite number"),
        ({"estimator__fit_intercept": False}, ValueError, "fit_intercept=True"),
        ({"estimator": Ridge()}, TypeError, "model="),
        ({"estimator": sk.PointwiseConstrainedRegressorCV(1.0)}, TypeError, "RegressorCV"),
        ({"risk": 0}, ValueError, "risk"),
        ({"confidence": 95}, ValueError, "confidence"),
    ],
)
def test_bad_parameters(changes, error, message):
    with pytest.raises(error, match=message):
        controlled().set_params(**changes).fit(*rows())


@parametrize_with_checks([Controlled(Regressor(1.0, 1.0, side="under"), risk=0.4, confidence=0.6)])
def test_check(estimator, check):
    check(estimator)
