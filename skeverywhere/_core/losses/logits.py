"""Losses of logits: one for two classes, and one per class for more."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from skeverywhere._core.losses.base import (
    FAR,
    Curvature,
    Expansion,
    PolyhedralLoss,
    RowLoss,
    SmoothLoss,
    Straightened,
    row_sum,
)

RESOLUTION = 2e-15


def log_probabilities(z: Tensor) -> Tensor:
    """Return the log probability of every class."""
    return logsigmoid(torch.cat([-z, z], dim=1)) if z.shape[1] == 1 else z.log_softmax(dim=1)


def relative_entropy(q: Tensor, log_p: Tensor) -> Tensor:
    """Return KL(q‖p) of each row, as a column."""
    return row_sum(torch.xlogy(q, q) - q * log_p)


@dataclass(frozen=True)
class BinaryLogLoss(SmoothLoss):
    """ℓ = log(1 + exp(−target·z)), for a target of ±1."""

    resolution = RESOLUTION

    def value(self, z: Tensor, target: Tensor) -> Tensor:
        return -logsigmoid(target * z).squeeze(1)

    def expand(self, z: Tensor, target: Tensor) -> Expansion:
        log_right = logsigmoid(target * z)
        minus_wrong = torch.expm1(log_right)
        curvature = log_right.exp().mul_(minus_wrong).neg_()
        return Expansion(log_right.neg_(), minus_wrong.mul_(target), Curvature(curvature))

    def fenchel_gap(self, z: Tensor, target: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        # Work with the rarer class, whose probability keeps its digits.
        towards_rare = torch.ones_like(z).masked_fill_(z > 0, -1.0)
        logit = -z.abs()
        p = logit.sigmoid()
        q = torch.addcmul(p, towards_rare, change).clamp_(0, 1)
        # KL(q‖p) = q·log q + (1 − q)·log(1 − q) − q·logit(p) − log(1 − p)
        drop = torch.special.xlog1py(1 - q, -q).add_(torch.xlogy(q, q))
        drop.addcmul_(q, logit, value=-1).sub_(logit.copy_(p).neg_().log1p_())
        return q.sub_(p).mul_(towards_rare), drop

    def straightened(self, tolerance: Tensor, target: Tensor | None = None) -> Straightened:
        wrong = -torch.expm1(-tolerance)  # The probability that the other class may have.
        return Straightened(Shortfall(), tolerance + wrong.log(), wrong)


@dataclass(frozen=True)
class MultinomialLogLoss(SmoothLoss):
    """ℓ = −log softmax(z) of the true class, for a one-hot target."""

    resolution = RESOLUTION

    def _loss(self, log_p: Tensor, target: Tensor) -> Tensor:
        return -row_sum(target * log_p)

    def value(self, z: Tensor, target: Tensor) -> Tensor:
        return self._loss(log_probabilities(z), target).squeeze(1)

    def relaxed(self, tolerance: Tensor) -> Straightened:
        """Against each rival alone, the true class must do at least as well."""
        return BinaryLogLoss().straightened(tolerance)._replace(loss=RivalLead())

    def expand(self, z: Tensor, target: Tensor) -> Expansion:
        log_p = log_probabilities(z)
        p = log_p.exp()
        gradient, curvature = p - target, Curvature(z.new_ones(len(z), 1), p)
        # The entries sum to zero, which gives a probability near 1 the digits that it lacks.
        gradient.addcmul_(p, row_sum(gradient), value=-1)
        return Expansion(self._loss(log_p, target), gradient, curvature)

    def fenchel_gap(self, z: Tensor, target: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        log_p = log_probabilities(z)
        p = log_p.exp()
        change = change.maximum(-p)
        total = row_sum(change)
        change = (change - p * total).div_(1 + total)  # So that p + change sums to 1.
        return change, relative_entropy((p + change).clamp_(min=0), log_p)


@dataclass(frozen=True)
class MultinomialDivergence(MultinomialLogLoss):
    """ℓ = KL(target‖model), for a target of probabilities: the log loss less a constant."""

    def _loss(self, log_p: Tensor, target: Tensor) -> Tensor:
        return relative_entropy(target, log_p)


@dataclass(frozen=True)
class BinaryDivergence(BinaryLogLoss):
    """ℓ = KL(target‖model), for a target of both classes' probabilities."""

    def value(self, z: Tensor, target: Tensor) -> Tensor:
        return MultinomialDivergence().value(z, target)

    def expand(self, z: Tensor, target: Tensor) -> Expansion:
        p = z.sigmoid()
        curvature = Curvature(p * (-z).sigmoid())
        return Expansion(self.value(z, target).unsqueeze(1), p - target[:, 1:], curvature)


@dataclass(frozen=True)
class ReverseDivergence(RowLoss):
    """ℓ = KL(model‖target), which is not convex in the logits."""

    def value(self, z: Tensor, target: Tensor) -> Tensor:
        log_p = log_probabilities(z)
        log_target = target.clamp(min=RESOLUTION).log()  # Trees give probabilities of zero.
        return (log_p.exp() * (log_p - log_target)).sum(dim=1)


@dataclass(frozen=True)
class Shortfall(PolyhedralLoss):
    """ℓ = −scale·target·z, for a target with a sign for each output. The error has no scale."""

    scale: float = 1.0

    def linear(self, z: Tensor, target: Tensor) -> Tensor:
        return row_sum(-self.scale * target * z)

    def slope(self, mixture: Tensor, target: Tensor) -> Tensor:
        return -self.scale * target * mixture

    def error(self, z: Tensor, target: Tensor) -> Tensor:
        return -row_sum(target * z).squeeze(1)

    def threshold(self, tolerance: Tensor) -> Tensor:
        return self.scale * tolerance


@dataclass(frozen=True)
class RivalLead(PolyhedralLoss):
    """ℓ = the largest logit of another class, less that of the one-hot target's class."""

    def linear(self, z: Tensor, target: Tensor) -> Tensor:
        return z - row_sum(z * target)

    def slope(self, mixture: Tensor, target: Tensor) -> Tensor:
        return mixture - target * row_sum(mixture)

    def pieces(self, z: Tensor, target: Tensor) -> Tensor:
        absent = -min(FAR, torch.finfo(z.dtype).max)
        return self.linear(z, target).masked_fill(target > 0, absent)
