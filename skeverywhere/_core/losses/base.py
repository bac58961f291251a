"""What a loss offers: a value to every solver, and more structure to the exact one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skeverywhere._core.link import IDENTITY

FAR = 1e150  # Stands for infinity where it would be multiplied by zero.


def row_sum(values: Tensor) -> Tensor:
    """Sum each row into a column, at no cost where there is one output."""
    if values.shape[1] == 2:  # torch reduces so short a row several times more slowly.
        return values[:, :1] + values[:, 1:]
    return values if values.shape[1] == 1 else values.sum(dim=1, keepdim=True)


def row_max(values: Tensor) -> Tensor:
    """Return each row's largest entry, as a column."""
    if values.shape[1] == 2:
        return values[:, :1].maximum(values[:, 1:])
    return values.amax(dim=1, keepdim=True)


class RowLoss(ABC):
    """A loss ℓ(z, target) of each row, and the error that a user's tolerance refers to."""

    convex = False
    quadratic = False  # Its Hessian is 2·I everywhere.
    of_residual = False  # It depends on z − target alone.
    resolution = 0.0  # Absolute rounding error of a value near zero.
    link = IDENTITY
    side = "both"  # Of the errors that count.
    output: int | None = None  # The one of several targets that it reads.

    @abstractmethod
    def value(self, z: Tensor, target: Tensor) -> Tensor:
        """Return ℓ, of shape (n_rows,)."""

    def error(self, z: Tensor, target: Tensor) -> Tensor:
        """Return the error in the tolerance's units, of shape (n_rows,)."""
        return self.value(z, target)

    def threshold(self, tolerance: Tensor) -> Tensor:
        """Return the loss c of a row whose error equals its tolerance."""
        return tolerance

    def row_threshold(self, tolerance: Tensor, target: Tensor) -> Tensor:
        """Return `threshold` for rows with these targets, which matter under a link."""
        return self.threshold(tolerance)

    def at_error(self, error: float) -> float:
        """Return a typical loss of an output that is off by this much."""
        return self.threshold(torch.tensor(error, dtype=torch.float64)).item()

    def variation(self, z: Tensor, target: Tensor, noise: float) -> Tensor:
        """Return how far ℓ can move when each output moves by `noise`, of shape (n_rows,)."""
        return noise * (self.steepness(z, target).squeeze(1) + noise) + self.resolution

    def error_noise(self, noise: float, tolerance: Tensor, target: Tensor) -> Tensor | float:
        """Return how far an error near its tolerance can move when the outputs move by `noise`."""
        return noise + self.resolution

    def steepness(self, z: Tensor, target: Tensor) -> Tensor:
        """Return the 1-norm of each row's gradient, as a column. Only convex losses know it."""
        raise NotImplementedError

    def on_side(self, side: str) -> "RowLoss":
        """Return the loss of errors in one direction, "over" or "under"."""
        raise ValueError("side needs a built-in loss. Put the direction into your own function.")

    def on_target(self, output: int) -> "RowLoss":
        """Return the loss of one of several targets."""
        raise ValueError(
            "A tolerance for each target needs loss='squared_error'. A function of your own has "
            "one value for each row, so give it one tolerance for each row."
        )

    def sides(self) -> list["RowLoss"]:
        """Return the losses that a bound on this one is stated in, each with one threshold."""
        return [self]

    def check_targets(self, y: np.ndarray, name: str) -> None:  # noqa: B027
        """Raise a ValueError for targets outside the loss's range."""


class Curvature(NamedTuple):
    """Each row's Hessian: diag(`scale`), or `scale`·(diag(p) − ppᵀ) for `probabilities` p."""

    scale: Tensor  # (n_rows, 1), (n_rows, n_outputs), or one for all rows
    probabilities: Tensor | None = None  # (n_rows, n_outputs)

    def times(self, direction: Tensor) -> Tensor:
        p = self.probabilities
        if p is None:
            return self.scale * direction
        return (direction - row_sum(p * direction)).mul_(p).mul_(self.scale)

    def subset(self, index: Tensor | slice) -> "Curvature":
        p = self.probabilities
        return Curvature(self.scale[index], None if p is None else p[index])

    def diagonal(self) -> Tensor:
        p = self.probabilities
        return self.scale if p is None else self.scale * p * (1 - p)


class Expansion(NamedTuple):
    """A loss to second order around the outputs of each row."""

    value: Tensor  # (n_rows, 1)
    gradient: Tensor  # (n_rows, n_outputs)
    curvature: Curvature


class SmoothLoss(RowLoss):
    """A convex loss with a continuous gradient."""

    convex = True

    @abstractmethod
    def expand(self, z: Tensor, target: Tensor) -> Expansion:
        """Return the value, the gradient and the curvature."""

    @abstractmethod
    def fenchel_gap(self, z: Tensor, target: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        """Tilt the tangent at `z`, and lower it until it is under the loss everywhere.

        Returns the nearest `change` of slope for which that is possible, and the drop, of shape
        (n_rows, 1). The drop is the Fenchel–Young gap ℓ(z) + ℓ*(q) − q·z at q = ∇ℓ(z) + change.
        """

    def steepness(self, z: Tensor, target: Tensor) -> Tensor:
        return row_sum(self.expand(z, target).gradient.abs())

    def straightened(self, tolerance: Tensor, target: Tensor) -> "Straightened | None":
        """Return linear inequalities that say `error` ≤ `tolerance`, if there are any."""
        return None

    def relaxed(self, tolerance: Tensor) -> "Straightened | None":
        """Return linear inequalities that follow from a bound which cannot be straightened."""
        return None


class Straightened(NamedTuple):
    """A bound on a smooth loss, as the same bound on a polyhedral one."""

    loss: "PolyhedralLoss"
    tolerance: Tensor
    slope: Tensor  # Of the smooth loss against the polyhedral one, at the bound.
    target: Tensor | None = None  # If it is not the smooth loss's.


class PolyhedralLoss(RowLoss):
    """The largest of a few affine pieces."""

    convex = True

    @abstractmethod
    def linear(self, z: Tensor, target: Tensor) -> Tensor:
        """Return the linear part of the pieces, of shape (n_rows, n_pieces)."""

    @abstractmethod
    def slope(self, mixture: Tensor, target: Tensor) -> Tensor:
        """Return the gradient of a weighted sum of the pieces: the adjoint of `linear`."""

    def pieces(self, z: Tensor, target: Tensor) -> Tensor:
        return self.linear(z - target if self.of_residual else z, target)

    def value(self, z: Tensor, target: Tensor) -> Tensor:
        return row_max(self.pieces(z, target)).squeeze(1)

    def steepness(self, z: Tensor, target: Tensor) -> Tensor:
        pieces = self.pieces(z, target)
        largest = torch.zeros_like(pieces).scatter_(1, pieces.argmax(dim=1, keepdim=True), 1.0)
        return row_sum(self.slope(largest, target).abs())


@dataclass(frozen=True)
class CallableLoss(RowLoss):
    """A user's function `(output, y) -> one loss per row`. A lone output has shape (n_rows,)."""

    function: Callable[[Tensor, Tensor], Tensor]

    def value(self, z: Tensor, target: Tensor) -> Tensor:
        output, y = z.squeeze(1), target.squeeze(1)
        try:
            losses = self.function(output, y)
        except RuntimeError as error:
            error.add_note(
                f"The function got output of shape {tuple(output.shape)} and y of type {y.dtype}. "
                "Two classes have one logit, and classes come as integers: y.to(output.dtype)."
            )
            raise
        if not torch.is_tensor(losses) or losses.shape != (len(z),):
            name = getattr(self.function, "__name__", type(self.function).__name__)
            got = f"shape {tuple(losses.shape)}" if torch.is_tensor(losses) else type(losses)
            raise ValueError(
                f"{name} must return a torch tensor with one value per row, of shape ({len(z)},); "
                f"got {got}. With a torch loss, pass reduction='none'."
            )
        return losses
