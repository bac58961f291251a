"""The choice of the pairs of inputs that interact."""

import numpy as np

from skeverywhere._core.rows import Rows, blocks
from skeverywhere._forms.spline_features import SplineFeatures
from skeverywhere._models.spline.smoothing import Smoothing

PRIOR_SHARE = 0.05  # The variance expected of an interaction, against that of the noise.


def best_pairs(
    additive: SplineFeatures, rows: Rows, fit: Smoothing, n_pairs: int
) -> list[tuple[int, ...]]:
    """Return the pairs whose products best explain the residuals of an additive fit.

    The score is a log Bayes factor that takes the products as uncorrelated, so that a few matrix
    products give it for every pair at once.
    """
    gradient = np.zeros((fit.residuals.shape[1], additive.size, additive.size))
    curvature, variances = np.zeros_like(gradient), np.zeros(additive.size)
    for block in blocks(len(rows), additive.size):
        design = additive(rows.subset(block)).data
        squares = design**2
        variances += fit.curvatures[block].mean(axis=1) @ squares
        for output in range(len(gradient)):
            gradient[output] += (design.T * fit.residuals[block, output]) @ design
            curvature[output] += (squares.T * fit.curvatures[block, output]) @ squares

    starts, sizes = [span.start for span in additive.spans], [e.size for e in additive.effects]
    information = fit.curvatures.mean(axis=1).sum()
    totals = np.repeat(np.add.reduceat(variances, starts) / information, sizes).clip(min=1e-12)
    prior = PRIOR_SHARE * fit.n_rows / information / np.outer(totals, totals)
    evidence = gradient**2 * prior / (1 + curvature * prior) - np.log1p(curvature * prior)
    scores = np.add.reduceat(np.add.reduceat(evidence.sum(axis=0), starts), starts, axis=1)
    first, second = np.triu_indices(len(starts), 1)
    best = np.argsort(-scores[first, second], kind="stable")[:n_pairs]
    return sorted((int(first[k]), int(second[k])) for k in best)
