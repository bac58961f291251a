"""The fitted attributes under which an estimator publishes a result."""

from skeverywhere._fitting.result import Predictor

FIELDS = {
    "model_": "function",
    "tolerance_": "tolerance",
    "gamma_": "gamma",
    "dual_coef_": "dual_coef",
    "violation_": "violation",
    "constraints_": "by_constraint",
    "certificate_": "certificate",
    "history_": "history",
    "n_iter_": "n_iter",
    "device_": "device",
}


def published(result: Predictor) -> dict[str, object]:
    """Return the attributes by name. A model that is still in training has only some of them."""
    fields = {name: getattr(result, k) for name, k in FIELDS.items() if hasattr(result, k)}
    return {"_result": result, **result.encoder.columns, **fields}
