"""scikit-learn estimators that fit under requirements, and show that they hold."""

from skeverywhere import _moved, inspection, metrics, model_selection, nn  # noqa: F401
from skeverywhere._core.certificate import Certificate
from skeverywhere._core.public import publish as _publish
from skeverywhere._core.verdict import Verdict
from skeverywhere._estimators.classifier import PointwiseConstrainedClassifier
from skeverywhere._estimators.regressor import PointwiseConstrainedRegressor
from skeverywhere._models.boosting import Boosting
from skeverywhere._models.kernel import Kernel
from skeverywhere._models.mlp import MLP
from skeverywhere._models.module import Module
from skeverywhere._models.polynomial import Polynomial
from skeverywhere._models.spline import Spline
from skeverywhere._risk.estimator import RiskControlledRegressor
from skeverywhere._solvers.adam import Adam
from skeverywhere._solvers.lbfgs import LBFGS
from skeverywhere._solvers.reweight.solver import Reweight
from skeverywhere.approximation import approximate
from skeverywhere.box import Box
from skeverywhere.constraints import (
    CustomConstraint,
    Invariance,
    LinearConstraint,
    Monotonic,
    RequiredCases,
)
from skeverywhere.exceptions import InfeasibleToleranceError
from skeverywhere.export import export_c, export_onnx
from skeverywhere.inspection import audit, error_bound, violation_bound
from skeverywhere.losses import Huber, Quantile
from skeverywhere.model_selection import (
    PointwiseConstrainedClassifierCV,
    PointwiseConstrainedRegressorCV,
    gamma_path,
    smallest_tolerance,
    tolerance_path,
)
from skeverywhere.objectives import StayClose, TotalVariation
from skeverywhere.repairing import repair
from skeverywhere.requirements import (
    Approximates,
    Bounded,
    Concave,
    Convex,
    Decreasing,
    Increasing,
    Indifferent,
    Slope,
)
from skeverywhere.tolerances import Relative
from skeverywhere.transforms import Shift, Swap
from skeverywhere.verification import verify

__version__ = "0.3.0"

__all__ = [
    "LBFGS",
    "MLP",
    "Adam",
    "Approximates",
    "Boosting",
    "Bounded",
    "Box",
    "Certificate",
    "Concave",
    "Convex",
    "CustomConstraint",
    "Decreasing",
    "Huber",
    "Increasing",
    "Indifferent",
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
    "Polynomial",
    "Quantile",
    "Relative",
    "RequiredCases",
    "Reweight",
    "RiskControlledRegressor",
    "Shift",
    "Slope",
    "Spline",
    "StayClose",
    "Swap",
    "TotalVariation",
    "Verdict",
    "approximate",
    "audit",
    "error_bound",
    "export_c",
    "export_onnx",
    "gamma_path",
    "inspection",
    "metrics",
    "model_selection",
    "nn",
    "repair",
    "smallest_tolerance",
    "tolerance_path",
    "verify",
    "violation_bound",
]
_publish(globals())
