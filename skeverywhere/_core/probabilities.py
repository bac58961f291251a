"""The probabilities of another library's classifier, which are not taken on trust."""

from typing import Any

import numpy as np

ROUNDING = 1e-5  # Of float32.


def predict_proba(classifier: Any, X: Any) -> Any:
    """Return `predict_proba`, unless it gives raw scores, as some boosters' objectives do."""
    answer = classifier.predict_proba(X)
    for part in map(np.asarray, answer if isinstance(answer, list) else [answer]):
        if len(outside := part[np.abs(part - 0.5) > 0.5 + ROUNDING]):
            raise ValueError(
                f"{type(classifier).__name__}.predict_proba returned {outside[0]:.3g}, which is no "
                "probability. Choose an objective that gives probabilities, such as XGBoost's "
                "'binary:logistic'."
            )
    return answer
