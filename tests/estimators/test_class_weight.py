"""Weights by class, against scikit-learn's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.utils.class_weight import compute_sample_weight

from skeverywhere import PointwiseConstrainedClassifier as Classifier
from skeverywhere import PointwiseConstrainedClassifierCV as ClassifierCV


def skewed(n_classes=2):
    shares = [0.15, 0.25][: n_classes - 1]
    X, y = make_classification(
        120, 5, n_informative=3, n_classes=n_classes, weights=shares, flip_y=0.1, random_state=0
    )
    return X, np.array(["a", "b", "c"])[y]


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("class_weight", ["balanced", {"a": 4, "b": 0.5}, {"a": 3}])
def test_with_no_bound_it_is_logistic_regression(n_classes, class_weight):
    X, y = skewed(n_classes)
    C = 1 / (0.01 * compute_sample_weight(class_weight, y).sum())
    theirs = LogisticRegression(C=C, class_weight=class_weight, tol=1e-10).fit(X, y)
    ours = Classifier(None, alpha=0.01, class_weight=class_weight).fit(X, y)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-4)


def test_a_row_of_weight_k_counts_as_k_rows_of_its_class():
    X, y = skewed()
    counts = np.random.default_rng(0).integers(4, size=len(y)) + 2 * (y == "a")
    weighted = Classifier(class_weight="balanced").fit(X, y, counts)
    repeated = Classifier(class_weight="balanced").fit(X.repeat(counts, 0), y.repeat(counts))
    assert_allclose(weighted.predict_proba(X), repeated.predict_proba(X), atol=1e-4)


def test_the_search_balances_each_split_as_a_grid_search_does():
    X, y = skewed()
    options = {"cv": 3, "scoring": "neg_log_loss"}
    ours = ClassifierCV(gammas=[0, 5], class_weight="balanced", **options).fit(X, y)
    grid = GridSearchCV(Classifier(class_weight="balanced"), {"gamma": [0, 5]}, **options).fit(X, y)
    assert_allclose(ours.cv_results_["mean_test_score"], grid.cv_results_["mean_test_score"], 1e-4)
    assert_allclose(ours.predict_proba(X), grid.predict_proba(X), atol=1e-4)


@pytest.mark.parametrize(
    "class_weight, message",
    [
        ("even", "class_weight must be None"),
        ([1, 2], "class_weight must be None"),
        ({"a": -1}, r"class_weight\['a'\] must be"),
        ({"a": np.nan}, r"class_weight\['a'\] must be"),
        ({"A": 2}, "not in class_weight"),
        ({"a": 0}, "no row of positive weight"),
        ({"a": 0, "b": 0}, "every row with a weight of zero"),
    ],
)
def test_bad_class_weight(class_weight, message):
    with pytest.raises(ValueError, match=message):
        Classifier(class_weight=class_weight).fit(*skewed())
