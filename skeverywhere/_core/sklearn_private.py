"""Every private name that we take from scikit-learn, so that a change there breaks one file."""

from typing import Any

from sklearn.utils.validation import _check_sample_weight as check_sample_weight
from sklearn.utils.validation import _num_samples as num_samples

__all__ = ["check_sample_weight", "num_samples", "own_requests"]


def own_requests(estimator: Any) -> Any:
    """Return the metadata that an estimator asks for itself, apart from what it passes on."""
    return estimator._get_metadata_request()
