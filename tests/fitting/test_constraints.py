"""Extra constraints and other objectives, as a user meets them."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import rel_entr
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    PolynomialFeatures,
    StandardScaler,
)

from skeverywhere import (
    MLP,
    CustomConstraint,
    InfeasibleToleranceError,
    Invariance,
    Monotonic,
    Relative,
    RequiredCases,
    Shift,
    StayClose,
    Swap,
    TotalVariation,
    violation_bound,
)
from skeverywhere.metrics import violation_scorer
from tests.kinds import classification, classifier, regression, regressor

X, y = regression()
SWAP = Swap({"sex": {"F": "M", "M": "F"}})


def people(n=120, seed=0):
    """A raw table with strings and gaps. The label follows sex, and falls with `gain`."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {"sex": rng.choice(["F", "M"], n), "gain": rng.normal(size=n), "age": rng.normal(size=n)},
        index=rng.permutation(n),
    )
    score = 2.0 * (table["sex"] == "M") - table["gain"] + table["age"] + rng.normal(size=n)
    table.iloc[::11, 0] = table.iloc[::7, 1] = np.nan
    return table, np.where(score > 1, "high", "low")


def fair_model(**parameters):
    preprocessor = make_column_transformer(
        (OneHotEncoder(), ["sex"]),
        (make_pipeline(SimpleImputer(), StandardScaler()), ["gain", "age"]),
    )
    constraints = {
        "sex": Invariance(SWAP, 0.1),
        "gain": Monotonic(Shift("gain", 1), label="high"),
    }
    parameters = {"preprocessor": preprocessor, "constraints": constraints} | parameters
    return classifier("linear", None, **parameters)


@pytest.mark.parametrize("frame", [lambda table: table, pl.from_pandas], ids=["pandas", "polars"])
@pytest.mark.parametrize("model", ["linear", "kernel"])
def test_constraints_on_the_columns_of_a_raw_table(frame, model):
    table, labels = people(60)
    table = frame(table)
    fitted = fair_model(model=model, alpha=0.01).fit(table, labels, np.resize([1, 2, 1], 60))
    assert fitted.certificate_.status == "optimal"
    logits = fitted.decision_function(table)
    assert 0.0999 < np.abs(fitted.decision_function(SWAP(table)) - logits).max() <= 0.1
    assert (fitted.decision_function(Shift("gain", 1)(table)) <= logits).all()
    assert fitted.constraints_["gain"].dual_coef_.any()
    assert not fitted.constraints_["gain"].dual_coef_[::7].any()


def test_a_network_meets_the_same_constraints():
    table, labels = people(60)
    model = fair_model(model=MLP(8), max_iter=5).fit(table, labels)
    assert model.certificate_.status == "local"
    logits = model.decision_function(table)
    assert np.abs(model.decision_function(SWAP(table)) - logits).max() <= 0.1
    assert (model.decision_function(Shift("gain", 1)(table)) <= logits).all()


def test_held_out_rows_are_checked_by_name():
    table, labels = people()
    model = fair_model().set_params(constraints__sex__gamma=0.01, constraints__gain__gamma=0.01)
    model.fit(table, labels)
    assert model.certificate_.failed == ("sex", "gain")
    assert "constraint 'sex': violated on 109 of 120 rows" in str(model.certificate_)
    for name in model.constraints_:
        assert_array_equal(
            model.violation(table, constraint=name), model.constraints_[name].violation_
        )

    new, new_labels = people(50, seed=1)
    logits = model.decision_function(new)
    moved = np.abs(model.decision_function(SWAP(new)) - logits)
    assert_allclose(model.violation(new, constraint="sex"), (moved - 0.1).clip(0))
    rise = model.decision_function(Shift("gain", 1)(new)) - logits
    assert_allclose(model.violation(new, constraint="gain"), rise.clip(0))
    assert violation_scorer(constraint="sex")(model, new, new_labels) == pytest.approx(-45 / 50)
    assert violation_bound(model, new, new_labels, constraint="gain").violation_rate == 42 / 50
    with pytest.raises(ValueError, match=r"no constraint 'age'.*\['sex', 'gain'\]"):
        model.violation(new, constraint="age")


def test_constraints_survive_clone_pickle_and_a_parallel_search():
    table, labels = people()
    model = pickle.loads(pickle.dumps(clone(fair_model())))
    grid = {"constraints__sex__gamma": [0.0, np.inf]}
    scoring = violation_scorer(constraint="sex")
    search = GridSearchCV(model, grid, scoring=scoring, cv=2, n_jobs=2, error_score="raise")
    search.fit(table, labels)
    assert search.best_params_ == {"constraints__sex__gamma": np.inf}
    assert search.cv_results_["mean_test_score"] == pytest.approx([-109 / 120, 0])
    stored = pickle.loads(pickle.dumps(search.best_estimator_))
    assert_array_equal(
        stored.predict_proba(table), fair_model().fit(table, labels).predict_proba(table)
    )


def test_nested_parameters():
    model = fair_model()
    assert model.get_params()["constraints__gain__transform__by"] == 1
    twin = clone(model).set_params(
        constraints__gain__gamma=3.0, constraints__gain=Monotonic(Shift("age", 2))
    )
    assert (twin.constraints["gain"].gamma, twin.constraints["gain"].transform.by) == (3.0, 2)
    assert model.constraints["gain"].gamma == np.inf
    assert model.set_params(model=MLP(), model__dropout=0.5).model.dropout == 0.5
    with pytest.raises(ValueError, match="no constraint 'age'"):
        model.set_params(constraints__age__gamma=1)
    with pytest.raises(ValueError, match=r"pass MLP\(\)"):
        regressor(model="mlp").set_params(model__dropout=0.1)
    with pytest.raises(ValueError, match=r"pass Boosting\(\)"):
        regressor(model="boosting").set_params(model__num_leaves=8)


def test_changing_a_constraint_leaves_the_fitted_model_alone():
    model = regressor(constraints={"up": Monotonic(Shift(1, 1), 0.01)}).fit(X, y)
    model.set_params(constraints__up__transform__by=-1)
    assert_array_equal(model.violation(X, constraint="up"), model.constraints_["up"].violation_)
    assert model.constraints_["up"].violation_.all()


def test_a_list_of_transforms():
    steps = [Shift(0, 1), Shift(1, 1), Shift(1, 2)]
    model = regressor(constraints={"up": Monotonic(steps, 0.01)}).fit(X, y)
    assert_allclose(model.constraints_["up"].dual_coef_, np.tile([0, 0.01, 0.01], (40, 1)))
    assert_allclose(model.constraints_["up"].violation_, -2 * model.coef_[1])
    assert_allclose(model.violation(X[:3], constraint="up"), -2 * model.coef_[1])


def test_a_transform_may_work_in_place():
    def shift(X):
        X[:, 1] += 1
        return X

    rows = X.copy()
    model = regressor(constraints={"up": Monotonic(shift)}).fit(rows, y)
    assert 0 <= model.coef_[1] < 1e-6
    assert_array_equal(rows, X)


@pytest.mark.parametrize("train", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("other", [np.asarray, sparse.csr_matrix], ids=["dense", "sparse"])
@pytest.mark.parametrize("model", ["linear", "kernel"])
def test_sparse_and_dense_rows_mix(train, other, model):
    def fit(train, other):
        constraints = {
            "up": Monotonic(lambda X: other(Shift(1, 1)(sparse.csr_array(X).toarray())), 3.0),
            "cases": RequiredCases(other(X[:2] + 1), [3, -3], 0.5),
        }
        fitted = regressor(model=model, alpha=0.1, constraints=constraints).fit(train(X.clip(0)), y)
        return fitted.certificate_.primal

    assert fit(train, other) == pytest.approx(fit(np.asarray, np.asarray), rel=1e-7)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_required_cases_by_margin(n_classes):
    X, y = classification(n_classes=n_classes)
    cases, wanted = 3 * np.eye(3)[:2], np.array([0, n_classes - 1])
    assert (classifier().fit(X, y).predict(cases) != wanted).all()
    model = classifier(constraints={"cases": RequiredCases(cases, wanted, margin=0.5)}).fit(X, y)
    log_p = np.sort(model.predict_log_proba(cases), axis=1)
    assert_array_equal(model.predict(cases), wanted)
    assert_allclose(log_p[:, -1] - log_p[:, -2], 0.5, atol=1e-6)
    assert model.constraints_["cases"].dual_coef_.shape == (2,)


def test_required_cases_may_be_lists_with_a_tolerance_for_each():
    cases = RequiredCases([[1, 0, 0], [2, 0, 0]], [5, 5], lambda X, y: X[:, 0] / 10)
    model = regressor(constraints={"cases": cases}).fit(X, y)
    assert (np.abs(model.predict(cases.X) - 5) <= [0.1, 0.2]).all()


def test_a_zero_tolerance_matters_only_on_rows_that_the_fit_must_meet():
    target = np.r_[0.0, y[1:]]
    weight = np.r_[0.0, np.ones(39)]
    constraints = {"calm": Invariance(Shift(0, 1), Relative(0.5))}
    model = regressor(constraints=constraints).fit(X, target, weight)
    assert model.certificate_.failed == ()
    assert_array_equal(np.flatnonzero(model.violation(X, target, "calm")), [0])
    assert_array_equal(np.flatnonzero(model.constraints_["calm"].violation_), [0])
    with pytest.raises(ValueError, match="pass y"):
        model.violation(X, constraint="calm")


def test_a_kernel_model_reaches_cases_far_from_the_training_rows():
    constraints = {"far": RequiredCases([[50.0, 0, 0]], [7.0], 0.1)}
    model = regressor(model="kernel", alpha=0.01, constraints=constraints).fit(X, y)
    assert model.predict([[50.0, 0, 0]]) == pytest.approx(6.9)


def test_a_conflict_names_only_the_constraints_that_take_part():
    constraints = {
        "bystander": Invariance(Shift(2, 1), 0.1),
        "up": Monotonic(Shift(0, 1)),
        "cases": RequiredCases(
            [[9, 0, 0], [0, 0, 0], [1, 0, 0]], [0, 1, 0], lambda X, y: [np.inf, 0.1, 0.1]
        ),
    }
    with pytest.raises(
        InfeasibleToleranceError, match=r"'up' .* and 'cases' \(rows 1, 2\)"
    ) as caught:
        regressor(constraints=constraints).fit(X, y)
    assert list(caught.value.constraints) == ["up", "cases"]
    assert caught.value.smallest_tolerance == np.inf
    assert not len(caught.value.rows)


def test_a_conflict_between_the_tolerance_and_a_constraint():
    model = regressor("linear", 0.1, np.inf, constraints={"up": Monotonic(Shift(0, 1))})
    with pytest.raises(
        InfeasibleToleranceError, match="together with the constraints 'up'"
    ) as caught:
        model.fit([[0], [1], [2]], [2, 1, 0])
    assert caught.value.smallest_tolerance == pytest.approx(1, rel=1e-6)
    assert_array_equal(caught.value.rows, [0, 2])


def test_a_hard_constraint_that_training_misses_is_named():
    cases = RequiredCases([[0, 0, 0], [0, 0, 0]], [0, 1], 0.1)
    with pytest.warns(ConvergenceWarning, match="hard constraint 'cases' fails"):
        model = regressor("mlp", constraints={"cases": cases}).fit(X, y)
    assert (model.certificate_.status, model.certificate_.failed) == ("not_converged", ("cases",))


def test_a_constraint_that_moves_no_row_warns():
    with pytest.warns(UserWarning, match="'typo' asks nothing"):
        regressor(constraints={"typo": Invariance(Swap({0: {7: 8}}), 0.1)}).fit(X, y)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        (Invariance(Shift(0, 1), 0), "tolerance of 0"),
        (Invariance(Shift(0, 1), "auto"), "tolerance must be a number"),
        (Invariance(Shift(0, 1), 0.1, np.nan), "gamma must be"),
        (Invariance("column", 0.1), "function from rows to rows"),
        (Invariance([], 0.1), "function from rows to rows"),
        (Invariance(lambda X: X[1:], 0.1), "keep every row"),
        (Invariance(lambda X: X[:, 1:], 0.1), "must match"),
        (Invariance(lambda X: None, 0.1), "must return the changed rows"),
        (Invariance(lambda X: X * np.nan, 0.1), "NaN"),
        (Monotonic(Shift(0, 1), label=1), "takes no label"),
        (RequiredCases(X, y), "either a tolerance or a margin"),
        (RequiredCases(X, y, 1.0, margin=1.0), "either a tolerance or a margin"),
        (RequiredCases(X, y, margin=1.0), "margin is for classifiers"),
        (RequiredCases(X, y, 0.0), "tolerance of 0"),
        (RequiredCases(X, y[1:], 1.0), "inconsistent numbers"),
        (RequiredCases(X, None, 1.0), "pass y"),
        (RequiredCases(X[:0], y[:0], 1.0), "0 sample"),
        (RequiredCases(pd.DataFrame(X), y, 1.0), "preprocessor="),
        (CustomConstraint("output", 1.0), "function must take"),
        (CustomConstraint(lambda output, y: output, np.nan), "tolerance must be"),
    ],
)
def test_a_bad_constraint_is_refused_by_name(constraint, message):
    with pytest.raises(ValueError, match=f"(?s)In constraint 'bad'.*{message}"):
        regressor(constraints={"bad": constraint}).fit(X, y)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        (Monotonic(Shift(0, 1)), r"pass label=, one of \[0, 1, 2\]"),
        (Monotonic(Shift(0, 1), label="x"), "label 'x', which is not among the classes"),
        (RequiredCases(X[:1], [7], margin=1.0), "label 7, which is not among the classes"),
        (RequiredCases(X[:1], [1], margin=-1.0), "margin must be"),
    ],
)
def test_a_bad_constraint_of_a_classifier(constraint, message):
    with pytest.raises(ValueError, match=message):
        classifier(constraints={"bad": constraint}).fit(*classification(n_classes=3))


def test_raw_cases_in_a_pipeline_point_to_the_preprocessor():
    table = pd.DataFrame(X, columns=list("abc"))
    for constraint in (RequiredCases(table[:2], y[:2], 1.0), Monotonic(Shift("a", 1))):
        pipeline = make_pipeline(StandardScaler(), regressor(constraints={"raw": constraint}))
        with pytest.raises(ValueError, match="preprocessor="):
            pipeline.fit(table, y)


def squared(output, y):
    return (output - y) ** 2


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"constraints": [Monotonic(Shift(0, 1))]}, "must be a dict"),
        ({"constraints": {"a__b": Monotonic(Shift(0, 1))}}, "without '__'"),
        ({"constraints": {"a": Shift(0, 1)}}, "must be an Invariance"),
        ({"solver": "newton", "model": "mlp"}, "linear or kernel"),
        ({"solver": "newton", "loss": squared}, "solver='lbfgs'"),
        ({"solver": "reweight"}, "reweight: "),
        ({"solver": "adam", "model": Ridge()}, "adam: "),
        ({"model": KNeighborsRegressor()}, "sample_weight"),
        ({"model": "mlp", "fit_intercept": False}, "would be ignored"),
        (
            {
                "model": HistGradientBoostingRegressor(),
                "constraints": {"a": Monotonic(Shift(0, 1))},
            },
            "No allowed solver",
        ),
        ({"loss": squared, "side": "over"}, "side needs a built-in loss"),
        ({"loss": lambda output, y: (output - y).mean()}, "one value per row"),
        ({"objective": "mean"}, "objective must be"),
        ({"objective": TotalVariation()}, "one input column"),
        ({"objective": StayClose(Ridge())}, "not fitted"),
        ({"objective": StayClose(y)}, "fitted estimator"),
        ({"objective": StayClose(Ridge().fit(X, y), kl="reverse")}, "kl is for classifiers"),
    ],
)
def test_an_unsupported_combination_is_refused(parameters, message):
    with pytest.raises(ValueError, match=message):
        regressor("linear", "auto", **parameters).fit(X, y)


def test_example_one_of_the_paper():
    """Minimise (θ − 1)² with θ ≤ x on every row: θ is the least x, which has all the dual mass."""
    x = np.random.default_rng(0).uniform(size=25)
    constant = np.zeros((25, 1))
    # θ − x ≤ 0 is a one-sided bound of x on the error against a target of 0.
    model = regressor("linear", lambda X, y: x, np.inf, side="over", loss="absolute_error")
    model.set_params(objective=StayClose(Ridge().fit(constant, np.ones(25))))
    model.fit(constant, np.zeros(25))
    assert model.certificate_.status == "optimal"
    assert x.min() - 1e-7 < model.intercept_ <= x.min()
    assert_allclose(model.dual_coef_, 2 * 25 * (1 - x) * (x == x.min()), rtol=1e-4)


def test_example_one_with_callables():
    x = np.random.default_rng(0).uniform(size=25)
    below = CustomConstraint(lambda output, x: output - x, tolerance=0.0)
    model = regressor("linear", None, objective=lambda output, x: (output - 1) ** 2)
    model.set_params(constraints={"below": below}).fit(np.zeros((25, 1)), x)
    assert model.certificate_.status == "local"
    assert x.min() - 1e-4 < model.intercept_ <= x.min()
    expected = 2 * 25 * (1 - x) * (x == x.min())
    assert_allclose(model.constraints_["below"].dual_coef_, expected, rtol=1e-2)


def test_callables_agree_with_the_built_in_losses():
    exact = regressor("linear", 0.5).fit(X, y)
    by_loss = regressor("linear", 0.25, loss=squared, tol=1e-6)
    by_parts = regressor("linear", None, objective=squared, tol=1e-6)
    by_parts.set_params(constraints={"bound": CustomConstraint(squared, 0.25, 2.0)})
    for model in (by_loss.fit(X, y), by_parts.fit(X, y)):
        assert model.certificate_.status == "local"
        assert np.isnan(model.certificate_.gap)
        assert model.certificate_.primal == pytest.approx(exact.certificate_.primal, rel=1e-5)
    assert_allclose(by_parts.violation(X, y, "bound"), by_loss.violation_, atol=1e-2)


def test_a_classifier_gives_a_callable_its_logits_and_class_positions():
    X, y = classification(n_classes=3)
    labels = np.array(["z", "x", "y"])[y]
    model = classifier(loss=torch.nn.CrossEntropyLoss(reduction="none"), tol=1e-6).fit(X, labels)
    exact = classifier().fit(X, labels)
    assert model.certificate_.primal == pytest.approx(exact.certificate_.primal, rel=1e-5)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_fine_tuning_in_both_directions_of_the_divergence(n_classes):
    X, y = classification(n_classes=n_classes)
    old = LogisticRegression().fit(X, y)
    new, labels = np.array([[0.0, 0, 3], [1, 1, 3]]), [0, 0]  # One class only.
    divergences = {}
    for kl, status in [("forward", "optimal"), ("reverse", "local")]:
        objective = StayClose(old, X, kl=kl)
        model = classifier("linear", -np.log(0.7), np.inf, objective=objective, alpha=0, tol=1e-6)
        model = clone(model).fit(new, labels)
        assert model.certificate_.status == status
        assert 0.7 <= model.predict_proba(new)[:, 0].min() < 0.701
        p, q = old.predict_proba(X), model.predict_proba(X)
        both = {"forward": rel_entr(p, q).sum() / 40, "reverse": rel_entr(q, p).sum() / 40}
        assert model.certificate_.primal == pytest.approx(both[kl])
        divergences[kl] = both
    assert divergences["forward"]["forward"] < divergences["reverse"]["forward"]
    assert divergences["reverse"]["reverse"] < divergences["forward"]["reverse"]


def test_staying_close_with_nothing_to_meet_returns_the_reference():
    old = Ridge(10).fit(X, y)
    model = regressor("linear", None, objective=StayClose(old), alpha=0).fit(X, -y)
    assert model.certificate_.status == "optimal"
    assert_allclose(model.coef_, old.coef_)


def test_a_reference_with_other_classes_is_refused():
    old = LogisticRegression().fit(*classification())
    with pytest.raises(ValueError, match="classes of y"):
        classifier(objective=StayClose(old)).fit(*classification(n_classes=3))


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, sparse.csr_array])
def test_total_variation_follows_the_sorted_input(container):
    x = np.random.default_rng(0).permutation(np.linspace(-1, 1, 21))[:, None]
    dense = FunctionTransformer(lambda X: sparse.csr_array(X).toarray())
    model = regressor("linear", 0.1, np.inf, objective=TotalVariation(), alpha=0)
    model.set_params(preprocessor=make_pipeline(dense, PolynomialFeatures(2, include_bias=False)))
    model.fit(container(x), x[:, 0] ** 2)
    assert model.certificate_.primal == pytest.approx(2 * 0.8 / 21, rel=1e-6)
