"""scikit-learn's linear models and GLMs."""

from typing import Any

import numpy as np

from skeverywhere._core.link import IDENTITY, LOG, LOGIT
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
    return Reading(_line(model))


@reads("sklearn", "PoissonRegressor", "GammaRegressor", "TweedieRegressor")
def _glm(model: Any) -> Reading:
    has_log = type(model._base_loss.link).__name__ == "LogLink"
    return Reading(_line(model), LOG if has_log else IDENTITY, model._linear_predictor)


@reads("sklearn", *WITHOUT_PROBABILITIES)
def _classifier(model: Any) -> Reading:
    return Reading(_line(model), None)


@reads("sklearn", "LogisticRegression", "LogisticRegressionCV", "LinearDiscriminantAnalysis")
@reads("sklearn", "SGDClassifier")
def _logistic(model: Any) -> Reading:
    has_logit = len(model.classes_) == 2 and getattr(model, "loss", "log_loss") == "log_loss"
    return Reading(_line(model), LOGIT if has_logit else None)


def _line(model: Any) -> Line:
    coef = np.array(dense(model.coef_), dtype=np.float64, ndmin=2)
    return Line(coef, np.zeros(len(coef)) + np.ravel(model.intercept_))
