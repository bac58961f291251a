"""The map from a model's outputs to its predictions or probabilities."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import expit, logit

from skeverywhere._core.digits import EPS


class Link:
    """The identity: the outputs are the predictions."""

    name = "identity"
    is_identity = True
    output = "prediction"  # What an output is, in words.
    unit = "in the target's units"

    def predictions(self, outputs: ArrayLike) -> np.ndarray:
        return np.asarray(outputs)

    def outputs(self, predictions: ArrayLike) -> np.ndarray:
        """Return the inverse of `predictions`. It is infinite beyond their range."""
        return np.asarray(predictions)

    def slope(self, output: float) -> float:
        """Return how far the prediction moves with this output."""
        return 1.0

    def inner(self, limit: float, inwards: int) -> float:
        """Return an output so far inside a limit that its prediction complies, however rounded.

        `inwards` is 1 for a lower limit, and −1 for an upper one.
        """
        return limit


class LogLink(Link):
    """The outputs are the logs of the predictions."""

    name, is_identity, output, unit = "log", False, "log of the prediction", "in natural logs"

    def predictions(self, outputs: ArrayLike) -> np.ndarray:
        # Errors are measured with torch's exponential, whose last digit is not always NumPy's.
        return torch.tensor(outputs, dtype=torch.float64, device="cpu").exp_().numpy()

    def outputs(self, predictions: ArrayLike) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(np.maximum(predictions, 0.0))

    def slope(self, output: float) -> float:
        return float(self.predictions(output))

    def inner(self, limit: float, inwards: int) -> float:
        return _moved(float(self.outputs(limit)), inwards)


class LogitLink(Link):
    """The output is the log odds of a probability."""

    name, is_identity, output, unit = "logit", False, "log odds", "in logits"

    def predictions(self, outputs: ArrayLike) -> np.ndarray:
        return expit(outputs)

    def outputs(self, predictions: ArrayLike) -> np.ndarray:
        return logit(np.clip(predictions, 0, 1))

    def slope(self, output: float) -> float:
        return float(expit(output) * expit(-output))

    def inner(self, limit: float, inwards: int) -> float:
        # The exponential of a rounded log probability has a relative error that grows with the log.
        margin = 16 * EPS * (1 - math.log(limit)) if 0 < limit < 1 else 0.0
        return _moved(float(self.outputs(limit * (1 + inwards * margin))), inwards)


class RoundedLink(Link):
    """A link as another library computes it: in its own precision, and 1 − p by subtraction."""

    is_identity = False

    def __init__(self, link: Link, dtype: np.dtype) -> None:
        self._link, self._dtype = link, dtype
        self.name, self.output, self.unit = link.name, link.output, link.unit

    def predictions(self, outputs: ArrayLike) -> np.ndarray:
        with np.errstate(over="ignore"):
            if self._link is LOGIT:  # Each step is rounded.
                odds = np.exp(-np.asarray(outputs, dtype=np.float64)).astype(self._dtype)
                return (1 / (1 + odds)).astype(np.float64)
            return self._link.predictions(outputs).astype(self._dtype).astype(np.float64)

    def outputs(self, predictions: ArrayLike) -> np.ndarray:
        return self._link.outputs(predictions)

    def slope(self, output: float) -> float:
        return self._link.slope(output)

    def inner(self, limit: float, inwards: int) -> float:
        if math.isfinite(self._link.outputs(limit)):
            size = 1.0 if self._link is LOGIT else limit
            limit += inwards * 4 * float(np.finfo(self._dtype).eps) * size
        return self._link.inner(limit, inwards)


def _moved(output: float, inwards: int) -> float:
    return output + inwards * 16 * EPS * (1 + abs(output)) if math.isfinite(output) else output


IDENTITY, LOG, LOGIT = Link(), LogLink(), LogitLink()
