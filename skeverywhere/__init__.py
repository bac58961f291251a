"""scikit-learn estimators that bound the error on every row."""

from skeverywhere import inspection, metrics, model_selection, nn
from skeverywhere._core.certificate import Certificate
from skeverywhere._estimators.classifier import PointwiseConstrainedClassifier
from skeverywhere._estimators.regressor import PointwiseConstrainedRegressor
from skeverywhere.constraints import (
    CustomConstraint,
    Invariance,
    LinearConstraint,
    Monotonic,
    RequiredCases,
)
from skeverywhere.exceptions import InfeasibleToleranceError
from skeverywhere.inspection import violation_bound
from skeverywhere.losses import Huber
from skeverywhere.model_selection import (
    PointwiseConstrainedClassifierCV,
    PointwiseConstrainedRegressorCV,
    gamma_path,
    smallest_tolerance,
    tolerance_path,
)
from skeverywhere.models.kernel import Kernel
from skeverywhere.models.mlp import MLP
from skeverywhere.models.module import Module
from skeverywhere.objectives import StayClose, TotalVariation
from skeverywhere.solvers.adam import Adam
from skeverywhere.solvers.lbfgs import LBFGS
from skeverywhere.solvers.reweight.solver import Reweight
from skeverywhere.tolerances import Relative
from skeverywhere.transforms import Shift, Swap

__version__ = "0.1.0"

__all__ = [
    "LBFGS",
    "MLP",
    "Adam",
    "Certificate",
    "CustomConstraint",
    "Huber",
    "InfeasibleToleranceError",
    "Invariance",
    "Kernel",
    "LinearConstraint",
    "Module",
    "Monotonic",
    "PointwiseConstrainedClassifier",
    "PointwiseConstrainedClassifierCV",
    "PointwiseConstrainedRegressor",
    "PointwiseConstrainedRegressorCV",
    "Relative",
    "RequiredCases",
    "Reweight",
    "Shift",
    "StayClose",
    "Swap",
    "TotalVariation",
    "gamma_path",
    "inspection",
    "metrics",
    "model_selection",
    "nn",
    "smallest_tolerance",
    "tolerance_path",
    "violation_bound",
]
