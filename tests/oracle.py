"""The documented problem, written again in cvxpy. It shares no code with the package's solvers."""

import warnings
from dataclasses import dataclass, field

import cvxpy as cp
import numpy as np
from scipy import sparse
from scipy.special import xlogy

import skeverywhere as ske


@dataclass
class Case:
    """A data set, and an unfitted linear estimator with numeric tolerances."""

    estimator: object
    X: np.ndarray
    y: np.ndarray
    sample_weight: np.ndarray | None = None
    as_sparse: bool = False

    def fit(self):
        X = sparse.csr_array(self.X) if self.as_sparse else self.X
        return self.estimator.fit(X, self.y, sample_weight=self.sample_weight)


@dataclass
class Hinge:
    name: str | None
    weight: np.ndarray
    loss: cp.Expression
    threshold: np.ndarray
    gamma: float
    unit: float  # The loss's scale, by which Clarabel's copy is divided.


@dataclass
class Answer:
    status: str
    value: float = np.nan  # The objective at the oracle's model, without its hard constraints.
    excess: float = np.nan  # That model's largest relative excess over a hard constraint.
    slack: float = np.nan  # What its excesses may have saved it.
    multipliers: dict = field(default_factory=dict)


class Oracle:
    """Variables are in standardised units; expressions are divided by their natural scale."""

    def __init__(self, case):
        self.case, self.est = case, case.estimator
        weight = np.ones(len(case.y)) if case.sample_weight is None else case.sample_weight
        self.kept = weight > 0
        self.X, self.y = case.X[self.kept], case.y[self.kept]
        self.total_weight, self.w = weight.sum(), weight[self.kept] / weight.sum()
        self.classifies = isinstance(self.est, ske.PointwiseConstrainedClassifier)
        self.centre = self.w @ self.X * self.est.fit_intercept
        if self.classifies:
            self.classes = np.unique(case.y)
            self.k = 1 if len(self.classes) == 2 else len(self.classes)
            self.offset, self.spread = np.zeros(self.k), 1.0
        else:
            Y = self.y.reshape(len(self.y), -1)
            self.k, self.offset = Y.shape[1], self.w @ Y * self.est.fit_intercept
            self.spread = np.sqrt(np.mean(self.w @ (Y - self.w @ Y) ** 2)) or 1.0
        self.unit = float(self.threshold(self.spread))
        ridge = self.est.alpha * self.spread**2 / self.unit
        deviation = np.sqrt(self.w @ (self.X - self.centre) ** 2 + ridge)
        self.scale = np.where(deviation > 0, deviation, 1.0)
        self.W, self.b = cp.Variable((self.X.shape[1], self.k)), cp.Variable((1, self.k))

        weights = cp.multiply(self.W, np.sqrt(ridge / 2) / self.scale[:, None])
        self.cost = self.objective() + (cp.sum_squares(weights) if ridge else 0)
        self.hinges = [h for h in self.all_hinges() if h.gamma and np.isfinite(h.threshold).any()]

    def outputs(self, X):
        z = ((X - self.centre) / self.scale) @ self.W
        return z + np.ones((len(X), 1)) @ self.b if self.est.fit_intercept else z

    def change(self, new, old):
        return ((new - old) / self.scale) @ self.W

    def threshold(self, tolerance):
        tolerance, loss = np.asarray(tolerance, dtype=float), self.est.loss
        if isinstance(loss, ske.Huber):
            linear = 2 * loss.delta * tolerance - loss.delta**2
            return np.where(tolerance <= loss.delta, tolerance**2, linear)
        return tolerance**2 if loss == "squared_error" else tolerance

    def one_hot(self, y):
        return (np.asarray(y)[:, None] == self.classes).astype(float)

    def cross_entropy(self, z, p):
        if self.k == 1:
            z = z[:, 0]
            if np.isin(p, [0, 1]).all():
                return cp.logistic(cp.multiply(p[:, 0] - p[:, 1], z))
            return cp.logistic(z) - cp.multiply(p[:, 1], z)
        return cp.log_sum_exp(z, axis=1) - cp.sum(cp.multiply(p, z), axis=1)

    def residual(self, X, y):
        return self.outputs(X) - (np.reshape(y, (len(X), -1)) - self.offset) / self.spread

    def loss(self, X, y, side="both"):
        """Return each row's loss, divided by `unit`."""
        if self.classifies:
            return self.cross_entropy(self.outputs(X), self.one_hot(y))
        r, loss = self.residual(X, y), self.est.loss
        if side != "both":
            r = cp.pos(r if side == "over" else -r)
        if isinstance(loss, ske.Huber):
            return cp.huber(r[:, 0], loss.delta / self.spread) * (self.spread**2 / self.unit)
        return cp.sum(cp.square(r), axis=1) if loss == "squared_error" else cp.abs(r[:, 0])

    def rival_lead(self, z, y):
        hot = self.one_hot(y)
        if self.k == 1:
            return cp.multiply(hot[:, 0] - hot[:, 1], z[:, 0])
        rivals = np.nonzero(hot == 0)[1].reshape(len(hot), -1)
        rows = np.arange(len(hot))
        best = cp.max(cp.vstack([z[rows, column] for column in rivals.T]), axis=0)
        return best - cp.sum(cp.multiply(hot, z), axis=1)

    def objective(self):
        objective = self.est.objective
        if objective is None:
            return self.w @ self.loss(self.X, self.y)
        if isinstance(objective, ske.TotalVariation):
            order = np.argsort(self.X[:, 0], kind="stable")
            steps = self.change(self.X[order[1:]], self.X[order[:-1]])
            return cp.sum(cp.abs(steps)) * self.spread / self.unit / self.total_weight
        X = self.X if objective.X is None else objective.X
        w = self.w if objective.X is None else np.full(len(X), 1 / len(X))
        if self.classifies:
            p = objective.reference.predict_proba(X)
            return w @ (self.cross_entropy(self.outputs(X), p) + xlogy(p, p).sum(axis=1))
        r = self.residual(X, objective.reference.predict(X))
        return w @ cp.sum(cp.square(r), axis=1) * self.spread**2 / self.unit

    def all_hinges(self):
        est, n = self.est, len(self.y)
        if est.tolerance is not None:
            per_row = callable(est.tolerance)
            tolerance = (
                est.tolerance(self.case.X, self.case.y)[self.kept] if per_row else est.tolerance
            )
            loss = self.loss(self.X, self.y, getattr(est, "side", "both"))
            yield Hinge(
                None, self.w, loss, self.threshold(tolerance) * np.ones(n), est.gamma, self.unit
            )
        for name, c in (est.constraints or {}).items():
            if isinstance(c, ske.RequiredCases):
                w = np.full(len(c.y), 1 / len(c.y))
                if c.margin is None:
                    loss, bound = self.loss(c.X, c.y), self.threshold(c.tolerance)
                else:
                    loss, bound = self.rival_lead(self.outputs(c.X), c.y), -c.margin
                yield Hinge(name, w, loss, np.full(len(w), bound), c.gamma, self.unit)
                continue
            transforms = c.transform if isinstance(c.transform, list) else [c.transform]
            for transform in transforms:
                d, w = self.change(transform(self.X), self.X), self.w / len(transforms)
                if isinstance(c, ske.Invariance):
                    if self.classifies and self.k > 1:
                        d = d @ (np.eye(self.k) - 1 / self.k)
                    # Clarabel's tolerances are absolute, and would swamp a small hard bound.
                    size = c.tolerance if np.isinf(c.gamma) else self.spread
                    loss = cp.sum(cp.square(d * (self.spread / size)), axis=1)
                    yield Hinge(name, w, loss, np.full(n, c.tolerance**2), c.gamma, size**2)
                elif self.classifies:
                    label = self.classes[1] if c.label is None else c.label
                    yield Hinge(name, w, self.rival_lead(d, [label] * n), np.zeros(n), c.gamma, 1.0)
                else:
                    yield Hinge(name, w, -d[:, 0], np.zeros(n), c.gamma, self.unit)

    def measure(self):
        """Return the objective at the variables' values, and each hard constraint's excess."""
        value, excesses = self.unit * float(self.cost.value), []
        for hinge in self.hinges:
            excess = np.maximum(hinge.unit * hinge.loss.value - hinge.threshold, 0)
            hard = np.isinf(hinge.gamma)
            excesses.append(excess * hard)
            value += 0 if hard else hinge.gamma * hinge.weight @ excess
        return value, excesses

    def objective_of(self, fitted):
        coef = np.reshape(fitted.coef_, (self.k, -1)).T
        self.W.value = coef * self.scale[:, None] / self.spread
        self.b.value = (fitted.intercept_ + self.centre @ coef - self.offset)[None] / self.spread
        return self.measure()[0]

    def solve(self, solver="CLARABEL"):
        objective, bounds = self.cost, []
        for hinge in self.hinges:
            rows = np.flatnonzero(np.isfinite(hinge.threshold))
            allowed = hinge.threshold[rows] / hinge.unit
            if np.isfinite(hinge.gamma):
                relaxation = cp.Variable(len(rows), nonneg=True)
                objective += hinge.gamma * hinge.unit / self.unit * hinge.weight[rows] @ relaxation
                allowed = allowed + relaxation
            bounds.append(hinge.loss[rows] <= allowed)
        problem = cp.Problem(cp.Minimize(objective), bounds)
        if not _run(problem, solver) or self.W.value is None:
            return Answer(problem.status or "failed")

        value, excesses = self.measure()
        answer = Answer(problem.status, value, 0.0, 0.0)
        for hinge, bound, excess in zip(self.hinges, bounds, excesses, strict=True):
            prices = np.zeros(len(excess))
            prices[np.isfinite(hinge.threshold)] = bound.dual_value * self.unit / hinge.unit
            answer.multipliers[hinge.name] = prices / hinge.weight
            answer.excess = max(answer.excess, excess.max() / hinge.unit)
            answer.slack += prices @ excess
        return answer

    def room(self):
        """Return a margin, in units of the losses, by which a model meets every hard constraint."""
        hard = [hinge for hinge in self.hinges if np.isinf(hinge.gamma)]
        margin, slacks = cp.Variable(), []
        for hinge in hard:
            rows = np.flatnonzero(np.isfinite(hinge.threshold))
            slacks.append(hinge.threshold[rows] / hinge.unit - hinge.loss[rows])
        bounds = [margin <= 1, cp.abs(self.W) <= 1e4, *(slack >= margin for slack in slacks)]
        if not _run(cp.Problem(cp.Maximize(margin), bounds), "CLARABEL") or margin.value is None:
            return np.nan
        return min((slack.value.min() for slack in slacks), default=1.0)


def _run(problem, solver):
    tight = dict.fromkeys(["tol_gap_abs", "tol_gap_rel", "tol_feas"], 1e-10)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Inaccuracy shows in the status and in the measured value.
        for options in [tight, {}] if solver == "CLARABEL" else [{}]:
            try:
                problem.solve(solver, canon_backend="SCIPY", **options)
                return True
            except cp.SolverError:
                continue
    return False
