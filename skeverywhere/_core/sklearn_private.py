"""Every private name that we take from scikit-learn, so that a change there breaks one file."""

from sklearn.utils.validation import _check_sample_weight as check_sample_weight
from sklearn.utils.validation import _num_samples as num_samples

__all__ = ["check_sample_weight", "num_samples"]
