"""The class paths that pickles of formats 1 and 2 name, and that no longer exist.

Unpickling imports them before any migration can run, so each gets a module in memory.
"""

import sys
from types import ModuleType, SimpleNamespace

from skeverywhere._models import (
    boosting,
    estimator,
    kernel,
    linear,
    mlp,
    module,
    polynomial,
    spline,
)
from skeverywhere._solvers import adam, lbfgs
from skeverywhere._solvers.reweight.solver import Reweight
from skeverywhere.inspection._displays import (
    convergence,
    errors,
    multipliers,
    requirement,
    trade_off,
)

MOVED: dict[str, type] = {
    "_estimators.compilation.Requirements": SimpleNamespace,
    "_estimators.encoder.Encoder": SimpleNamespace,
    "inspection.displays.convergence.ConvergenceDisplay": convergence.ConvergenceDisplay,
    "inspection.displays.errors.ErrorDistributionDisplay": errors.ErrorDistributionDisplay,
    "inspection.displays.multipliers.MultiplierDisplay": multipliers.MultiplierDisplay,
    "inspection.displays.requirement.RequirementDisplay": requirement.RequirementDisplay,
    "inspection.displays.trade_off.TradeOffDisplay": trade_off.TradeOffDisplay,
    "models.boosting.Boosting": boosting.Boosting,
    "models.estimator.AverageFunction": estimator.AverageFunction,
    "models.estimator.EstimatorModel": estimator.EstimatorModel,
    "models.kernel.Kernel": kernel.Kernel,
    "models.kernel.KernelFeatures": kernel.KernelFeatures,
    "models.kernel.Similarity": kernel.Similarity,
    "models.linear.Identity": linear.Identity,
    "models.linear.Linear": linear.Linear,
    "models.linear.LinearFunction": linear.LinearFunction,
    "models.mlp.MLP": mlp.MLP,
    "models.mlp.MLPFunction": mlp.MLPFunction,
    "models.module.Module": module.Module,
    "models.module.ModuleFunction": module.ModuleFunction,
    "models.polynomial.Polynomial": polynomial.Polynomial,
    "models.spline.model.Spline": spline.Spline,
    "solvers.adam.Adam": adam.Adam,
    "solvers.lbfgs.LBFGS": lbfgs.LBFGS,
    "solvers.reweight.solver.Reweight": Reweight,
}

for path, kind in MOVED.items():
    home, (*parts, name) = __package__, path.split(".")
    for part in parts:
        sys.modules.setdefault(home := f"{home}.{part}", ModuleType(home))
    setattr(sys.modules[home], name, kind)
