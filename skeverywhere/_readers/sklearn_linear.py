"""scikit-learn's linear models and GLMs."""

import copy
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from skeverywhere._core.link import IDENTITY, LOG, LOGIT, Link
from skeverywhere._forms.additive import Line
from skeverywhere._readers.registry import Reading, reads
from skeverywhere._readers.steps import dense

REGRESSORS = (
    *("LinearRegression", "Ridge", "RidgeCV", "Lasso", "LassoCV", "ElasticNet", "ElasticNetCV"),
    *("MultiTaskLasso", "MultiTaskLassoCV", "MultiTaskElasticNet", "MultiTaskElasticNetCV"),
    *("Lars", "LarsCV", "LassoLars", "LassoLarsCV", "LassoLarsIC"),
    *("OrthogonalMatchingPursuit", "OrthogonalMatchingPursuitCV", "BayesianRidge"),
    *("ARDRegression", "HuberRegressor", "QuantileRegressor", "TheilSenRegressor"),
    *("SGDRegressor", "PassiveAggressiveRegressor", "LinearSVR"),
)
WITHOUT_PROBABILITIES = (
    *("RidgeClassifier", "RidgeClassifierCV", "Perceptron", "PassiveAggressiveClassifier"),
    "LinearSVC",
)


@reads("sklearn", *REGRESSORS)
def _regressor(model: Any) -> Reading:
    return _reading(model, IDENTITY)


@reads("sklearn", "PoissonRegressor", "GammaRegressor", "TweedieRegressor")
def _glm(model: Any) -> Reading:
    has_log = type(model._base_loss.link).__name__ == "LogLink"
    return _reading(model, LOG if has_log else IDENTITY)._replace(scores=model._linear_predictor)


@reads("sklearn", *WITHOUT_PROBABILITIES)
def _classifier(model: Any) -> Reading:
    return _reading(model, None)


@reads("sklearn", "LogisticRegression", "LogisticRegressionCV", "LinearDiscriminantAnalysis")
@reads("sklearn", "SGDClassifier")
def _logistic(model: Any) -> Reading:
    has_logit = len(model.classes_) == 2 and getattr(model, "loss", "log_loss") == "log_loss"
    return _reading(model, LOGIT if has_logit else None)


def _reading(model: Any, link: Link | None) -> Reading:
    coef = np.array(dense(model.coef_), dtype=np.float64, ndmin=2)
    line = Line(coef, np.zeros(len(coef)) + np.ravel(model.intercept_))
    return Reading(line, link, rewritten=partial(_rewritten, model))


def _rewritten(model: Any, line: Line) -> Any:
    other, old = copy.deepcopy(model), model.coef_
    coef = line.coef.reshape(old.shape).astype(old.dtype)
    other.coef_ = type(old)(coef) if sparse.issparse(old) else coef
    if line.intercept.any():
        old = np.asarray(model.intercept_)
        other.intercept_ = line.intercept.reshape(old.shape).astype(old.dtype)[()]
    return other
