"""The map between a regressor's outputs and its predictions."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from skeverywhere._core.digits import EPS


class Link:
    """The identity: the outputs are the predictions."""

    def predictions(self, outputs: ArrayLike) -> np.ndarray:
        return np.asarray(outputs)

    def outputs(self, predictions: ArrayLike) -> np.ndarray:
        return np.asarray(predictions)

    def inner(self, limit: ArrayLike, inwards: int) -> np.ndarray:
        """Return an output so far inside a limit that its prediction complies, however rounded.

        `inwards` is 1 for a lower limit, and −1 for an upper one.
        """
        return np.asarray(limit)


class LogLink(Link):
    """The outputs are the logs of the predictions. Zero and less have the output −∞."""

    def predictions(self, outputs: ArrayLike) -> np.ndarray:
        # Errors are measured with torch's exponential, whose last digit is not always NumPy's.
        return torch.tensor(outputs, dtype=torch.float64, device="cpu").exp_().numpy()

    def outputs(self, predictions: ArrayLike) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(np.maximum(predictions, 0.0))

    def inner(self, limit: ArrayLike, inwards: int) -> np.ndarray:
        output = self.outputs(limit)
        return output + inwards * 16 * EPS * (1 + np.abs(np.nan_to_num(output, posinf=0, neginf=0)))


IDENTITY, LOG = Link(), LogLink()
