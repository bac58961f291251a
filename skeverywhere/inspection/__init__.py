"""Understanding a fit: what holds on new rows, and which rows are responsible for its cost."""

from skeverywhere._core.public import publish as _publish
from skeverywhere.inspection._displays.convergence import ConvergenceDisplay
from skeverywhere.inspection._displays.effects import EffectDisplay
from skeverywhere.inspection._displays.errors import ErrorDistributionDisplay
from skeverywhere.inspection._displays.multipliers import MultiplierDisplay
from skeverywhere.inspection._displays.requirement import RequirementDisplay
from skeverywhere.inspection._displays.trade_off import TradeOffDisplay
from skeverywhere.inspection.attribution import contributions
from skeverywhere.inspection.audit_page import Audit
from skeverywhere.inspection.auditing import audit
from skeverywhere.inspection.generalization import GeneralizationBound, generalization_bound
from skeverywhere.inspection.guarantees import (
    ViolationBound,
    error_bound,
    held_out_rows_needed,
    violation_bound,
)
from skeverywhere.inspection.perturbation import sensitivity
from skeverywhere.inspection.reports import group_summary, row_report
from skeverywhere.inspection.scorecard import effects

__all__ = [
    "Audit",
    "ConvergenceDisplay",
    "EffectDisplay",
    "ErrorDistributionDisplay",
    "GeneralizationBound",
    "MultiplierDisplay",
    "RequirementDisplay",
    "TradeOffDisplay",
    "ViolationBound",
    "audit",
    "contributions",
    "effects",
    "error_bound",
    "generalization_bound",
    "group_summary",
    "held_out_rows_needed",
    "row_report",
    "sensitivity",
    "violation_bound",
]
_publish(globals())
