"""Required cases, as limits on combinations of a model's outputs."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from skeverywhere._core.checks import check_number
from skeverywhere._core.link import LOGIT
from skeverywhere._core.rows import class_labels, numeric_targets
from skeverywhere._core.sample import check_lengths
from skeverywhere._verify.response import Response
from skeverywhere.constraints import RequiredCases
from skeverywhere.tolerances import Relative, by_target, row_tolerances, target_names


class Limits(NamedTuple):
    """For each i, weights[i]·f at case `cases[i]` is at most `limits[i]`."""

    cases: np.ndarray
    weights: np.ndarray
    limits: np.ndarray
    sizes: np.ndarray  # The most that a margin may be a share of.


def limits_of(cases: RequiredCases, n_cases: int, response: Response) -> Limits:
    if math.isfinite(cases._checked_gamma()):
        raise ValueError("A repair meets every case, so RequiredCases takes no finite gamma here.")
    if (cases.tolerance is None) == (cases.margin is None):
        raise ValueError("RequiredCases takes either a tolerance or a margin.")
    y = class_labels(cases.y) if response.labels else numeric_targets(cases.y)
    check_lengths(n_cases, y)
    found = (_on_classes if response.labels else _on_targets)(cases, y, response)
    return Limits(*(part[found.limits < np.inf] for part in found))


def _on_targets(cases: RequiredCases, y: np.ndarray, response: Response) -> Limits:
    n, width = len(y), response.n_outputs
    if cases.tolerance is None:
        raise ValueError("margin is for classifiers. Give a regressor's cases a tolerance.")
    if y.size != n * width:
        raise ValueError(f"y has shape {y.shape}, but the model has {width} outputs.")
    if isinstance(cases.tolerance, Mapping):
        tolerance = by_target(cases.tolerance, target_names(cases.y), n, width)
    else:
        tolerance = np.asarray(row_tolerances(cases.tolerance, cases.X, y, n))
    if width > 1 and tolerance.ndim < 2:
        raise ValueError("With several targets, give each its own tolerance, as {target: number}.")
    if not tolerance.all():
        raise ValueError("Floating point cannot meet a tolerance of 0. Give a small positive one.")
    y, tolerance = y.ravel(), np.broadcast_to(tolerance.ravel(), y.size)
    low, high = (response.link.outputs(y + sign * tolerance) for sign in (-1, 1))
    if not (low < high).all():
        raise ValueError("A case lies outside the range of the model's link. Check its target.")
    weights = np.tile(np.eye(width), (n, 1))
    index, sizes = np.tile(np.arange(n).repeat(width), 2), np.tile(high - low, 2)
    return Limits(index, np.vstack([weights, -weights]), np.r_[high, -low], sizes)


def _on_classes(cases: RequiredCases, y: np.ndarray, response: Response) -> Limits:
    labels = y.tolist()
    if unknown := [label for label in labels if label not in response.labels]:
        raise ValueError(f"y has the label {unknown[0]!r}, which is not among {response.labels}.")
    if cases.tolerance is None:
        margin = check_number("margin", cases.margin)
        leads = [_leads(response, label, margin) for label in labels]
        index = np.arange(len(y)).repeat(len(response.labels) - 1)
        limits = np.full(len(index), 0.0 if response.are_probabilities else -margin)
        return Limits(index, -np.concatenate(leads), limits, np.full(len(index), np.inf))
    if isinstance(cases.tolerance, Relative):
        raise ValueError("Relative is for regression. Give a number, or {class: number}.")
    if not response.are_probabilities and response.link.name != LOGIT.name:
        raise ValueError("A tolerance needs a forest, or the logit of two classes. Give a margin.")
    least = np.exp(-row_tolerances(cases.tolerance, cases.X, y, len(y))) * np.ones(len(y))
    if (least == 1).any():
        raise ValueError("Floating point cannot meet a tolerance of 0. Give a small positive one.")
    weights = np.array([response.quantities(label, "RequiredCases")[0].weights for label in labels])
    sizes = 1 - least if response.are_probabilities else np.full(len(y), np.inf)
    return Limits(np.arange(len(y)), -weights, -response.link.outputs(least), sizes)


def _leads(response: Response, label: object, margin: float) -> np.ndarray:
    """Return the weights of a class's lead over each rival."""
    if not response.are_probabilities:
        return np.array([each.weights for each in response.quantities(label, "RequiredCases")])
    # A lead in the logits is a ratio of the probabilities.
    outputs, k = np.eye(response.n_outputs), response.labels.index(label)
    return math.exp(-margin) * outputs[k] - np.delete(outputs, k, axis=0)
