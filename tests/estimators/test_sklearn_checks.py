"""scikit-learn's own checks of an estimator, on every model and every loss."""

from functools import partial

import pytest
import torch
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks

import skeverywhere as sk
from skeverywhere import PointwiseConstrainedClassifier as Classifier
from skeverywhere import PointwiseConstrainedRegressor as Regressor


class FittingModule(sk.Module):
    """Sizes its layer to each check's columns and classes, as a user would know to."""

    def _n_weights(self, rows):
        return 0

    def _build(self, problem, seed):
        sizes = problem.train.data.shape[1], problem.task.n_outputs
        return sk.Module(self.module(*sizes, dtype=torch.float64))._build(problem, seed)


class Named(partial):
    def __repr__(self):
        """Leave out the address, since every process must give a test the same name."""
        return self.func.__name__


def squared(output, y):
    return (output - y).square().reshape(len(y), -1).sum(dim=1)


def cross_entropy(logits, y):
    logits = torch.stack([0 * logits, logits], dim=1) if logits.ndim == 1 else logits
    return torch.nn.functional.cross_entropy(logits, y, reduction="none")


ADAM = {"solver": sk.Adam(0.1, finish=0), "max_iter": 8}
MODELS = {
    "linear": {},
    "spline": {"model": sk.Spline(3)},
    "polynomial": {"model": sk.Polynomial(2)},
    "kernel": {"model": "kernel"},
    "mlp": {"model": sk.MLP(8), **ADAM},
    "module": {"model": FittingModule(torch.nn.Linear), **ADAM},
    "boosting": {"model": sk.Boosting(5, 0.5, min_child_samples=5)},
}
LOSSES = ["absolute_error", sk.Huber(), sk.Quantile(0.7), "poisson", "gamma"]
ESTIMATORS = [
    *(kind(**settings) for kind in (Regressor, Classifier) for settings in MODELS.values()),
    Regressor(model=DecisionTreeRegressor(max_depth=5), max_iter=2),
    # The check of class_weight gives scikit-learn's own trees this least leaf.
    Classifier(
        model=DecisionTreeClassifier(max_depth=5, min_weight_fraction_leaf=0.01), max_iter=2
    ),
    *(Regressor(loss=loss) for loss in LOSSES),
    # Splines and trees treat a robust loss, and a link, in ways of their own.
    *(
        Regressor(loss=loss, **MODELS[name])
        for loss in LOSSES[2:4]
        for name in ("spline", "boosting")
    ),
    Regressor(loss=Named(squared), **ADAM),
    Classifier(loss=Named(cross_entropy), **ADAM),
]


@pytest.mark.filterwarnings("ignore:alpha=0.01 would be ignored")  # A check sets it.
@pytest.mark.filterwarnings("ignore:The columns are collinear")  # A quadratic, on a dozen rows.
@parametrize_with_checks(ESTIMATORS)
def test_check(estimator, check):
    if "sample_weight_equivalence" in check.func.__name__:
        if isinstance(estimator.model, sk.Boosting):
            pytest.skip("LightGBM's bins and its least leaf count rows, not their weights.")
        if isinstance(estimator.solver, sk.Adam):
            pytest.skip("Adam's batches and its multipliers' steps count rows, not their weights.")
    check(estimator)
