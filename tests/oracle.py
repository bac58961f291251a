"""The documented problem, written again in cvxpy. It shares no code with the package's solvers."""

import warnings
from dataclasses import dataclass, field

import cvxpy as cp
import numpy as np
from scipy import sparse
from scipy.special import xlogy

import skeverywhere as ske

ROUNDINGS = 4  # Of an output, between its sum here and in `predict`.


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
    squared: bool = False  # Whether the loss is a square, whose slope vanishes with it.
    gain: float = 1.0  # The factor by which the loss magnifies the model's outputs.
    stand_in: tuple | None = None  # A loss and constraints, where cvxpy sees no convexity.
    among: np.ndarray | slice = field(default_factory=lambda: slice(None))  # Its owner's rows.

    @property
    def rows(self):
        """Those that Clarabel sees. Far looser bounds would ruin its scaling."""
        return np.flatnonzero(self.threshold < 1e4 * self.unit)


@dataclass
class Answer:
    status: str
    value: float = np.nan  # The objective at the oracle's model, without its hard constraints.
    model: np.ndarray | None = None
    multipliers: dict = field(default_factory=dict)


class Oracle:
    """Variables are in standardised units; expressions are divided by their natural scale.

    A model is a matrix of weights on the user's columns, with the intercepts as its last row.
    """

    def __init__(self, case):
        self.case, self.est = case, case.estimator
        weight = np.ones(len(case.y)) if case.sample_weight is None else case.sample_weight
        self.kept = weight > 0
        self.X, self.y = case.X[self.kept], case.y[self.kept]
        self.total_weight, self.w = weight.sum(), weight[self.kept] / weight.sum()
        self.classifies = isinstance(self.est, ske.PointwiseConstrainedClassifier)
        self.squared = self.est.loss == "squared_error"
        self.logs = self.est.loss in ("poisson", "gamma")
        self.level = getattr(self.est.loss, "level", None)
        # About the first row, so that a constant column becomes exactly zero.
        self.centre = (self.X[0] + self.w @ (self.X - self.X[0])) * self.est.fit_intercept
        if self.classifies:
            self.classes = np.unique(case.y)
            self.k = 1 if len(self.classes) == 2 else len(self.classes)
            self.offset, self.spread = np.zeros(self.k), 1.0
        else:
            Y = self.y.reshape(len(self.y), -1)
            self.k, self.offset = Y.shape[1], self.w @ Y * self.est.fit_intercept
            self.spread = np.sqrt(np.mean(self.w @ (Y - self.w @ Y) ** 2)) or 1.0
        self.unit = float(self.threshold(self.spread))
        if self.level:
            self.unit *= max(self.level, 1 - self.level)
        if self.logs:
            mean = self.w @ self.y
            self.offset = np.log([mean]) * self.est.fit_intercept
            self.spread = np.sqrt(np.log1p(self.w @ (self.y / mean - 1) ** 2)) or 1.0
            self.unit = self.spread**2 / 2 * (mean if self.est.loss == "poisson" else 1)
        ridge = self.est.alpha * self.spread**2 / self.unit
        deviation = np.sqrt(self.w @ (self.X - self.centre) ** 2 + ridge)
        self.scale = np.where(deviation > 0, deviation, 1.0)
        self.W, self.b = cp.Variable((self.X.shape[1], self.k)), cp.Variable((1, self.k))

        weights = cp.multiply(self.W, np.sqrt(ridge / 2) / self.scale[:, None])
        self.cost = self.objective() + (cp.sum_squares(weights) if ridge else 0)
        self.hinges = [h for h in self.all_hinges() if h.gamma]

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

    def log_mean(self, X):
        return self.offset[0] + self.spread * self.outputs(X)[:, 0]

    def deviance(self, z, y):
        """Return half the deviance of the mean exp(z), divided by `unit`."""
        if self.est.loss == "gamma":
            return (cp.exp(np.log(y) - z) + z - np.log(y) - 1) / self.unit
        size = np.where(y > 0, y, self.w @ self.y)  # Exponentials near 1 suit Clarabel.
        r = z - np.log(size)
        return cp.multiply(size / self.unit, cp.exp(r) - cp.multiply(y > 0, r + 1))

    def band(self, name, w, X, y, tolerance, gamma, side="both"):
        """Yield the hinges that keep each prediction within its tolerance of the target."""
        tolerance = tolerance * np.ones(len(y))
        if not (self.logs or self.level):
            loss, bound = self.loss(X, y, side), self.threshold(tolerance)
            yield Hinge(name, w, loss, bound, gamma, self.unit, self.squared)
            return
        for sign in {"both": [1, -1], "over": [1], "under": [-1]}[side]:
            if self.level:
                slope = 1 - self.level if sign > 0 else self.level
                error = sign * self.residual(X, y)[:, 0]
                yield Hinge(name, w, error, slope * tolerance, gamma, slope * self.spread)
                continue
            edge = y + sign * tolerance
            if not (rows := (edge > 0) & np.isfinite(edge)).any():
                continue
            z, target, edge = self.log_mean(X[rows]), y[rows], np.log(edge[rows])
            centre = np.log(target, out=edge - 50, where=target > 0)
            if np.isinf(gamma):
                centre = np.where(target > 0, centre, edge - 1)
                error, bound = sign * (z - centre) / self.spread, sign * (edge - centre)
                yield Hinge(name, w[rows], error, bound, gamma, self.spread, among=rows)
                continue
            loss = self.deviance((cp.maximum if sign > 0 else cp.minimum)(z, centre), target)
            further = cp.Variable(len(target))
            stand_in = self.deviance(further, target), [sign * (further - z) >= 0]
            bound = self.unit * self.deviance(edge, target).value
            yield Hinge(name, w[rows], loss, bound, gamma, self.unit, stand_in=stand_in, among=rows)

    def loss(self, X, y, side="both"):
        """Return each row's loss, divided by `unit`."""
        if self.classifies:
            return self.cross_entropy(self.outputs(X), self.one_hot(y))
        if self.logs:
            return self.deviance(self.log_mean(X), y)
        r, loss = self.residual(X, y), self.est.loss
        if self.level:
            return cp.maximum((1 - self.level) * r, -self.level * r)[:, 0] * self.spread / self.unit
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
        if self.logs:
            return w @ self.loss(X, objective.reference.predict(X))
        r = self.residual(X, objective.reference.predict(X))
        return w @ cp.sum(cp.square(r), axis=1) * self.spread**2 / self.unit

    def all_hinges(self):
        est, n = self.est, len(self.y)
        if est.tolerance is not None:
            per_row = callable(est.tolerance)
            tolerance = (
                est.tolerance(self.case.X, self.case.y)[self.kept] if per_row else est.tolerance
            )
            side = getattr(est, "side", "both")
            yield from self.band(None, self.w, self.X, self.y, tolerance, est.gamma, side)
        for name, c in (est.constraints or {}).items():
            if isinstance(c, ske.RequiredCases):
                w = np.full(len(c.y), 1 / len(c.y))
                if c.margin is None:
                    yield from self.band(name, w, c.X, c.y, c.tolerance, c.gamma)
                else:
                    lead = self.rival_lead(self.outputs(c.X), c.y)
                    yield Hinge(name, w, lead, np.full(len(w), -c.margin), c.gamma, self.unit)
                continue
            transforms = c.transform if isinstance(c.transform, list) else [c.transform]
            for transform in transforms:
                d, w = self.change(transform(self.X), self.X), self.w / len(transforms)
                if isinstance(c, ske.Invariance):
                    if self.classifies and self.k > 1:
                        d = d @ (np.eye(self.k) - 1 / self.k)
                    # Clarabel's tolerances are absolute, and would swamp a small hard bound.
                    size = c.tolerance if np.isinf(c.gamma) else self.spread
                    gain, bound = self.spread / size, np.full(n, c.tolerance**2)
                    loss = cp.sum(cp.square(d * gain), axis=1)
                    yield Hinge(name, w, loss, bound, c.gamma, size**2, True, gain)
                    continue
                # They would swamp a small step too.
                gain = 1 / np.abs((transform(self.X) - self.X) / self.scale).max()
                if self.classifies:
                    label = self.classes[1] if c.label is None else c.label
                    fall = self.rival_lead(d * gain, [label] * n)
                else:
                    fall = -d[:, 0] * gain
                yield Hinge(name, w, fall, np.zeros(n), c.gamma, self.unit / gain, gain=gain)

    def model(self):
        """Return the variables' values as a model, or None if a solve left none."""
        if self.W.value is None:
            return None
        coef = self.W.value * self.spread / self.scale[:, None]
        b = np.zeros(self.k) if self.b.value is None else self.b.value[0] * self.est.fit_intercept
        return np.vstack([coef, self.offset + self.spread * b - self.centre @ coef])

    def measure(self, model, roundings=0):
        """Return a model's objective without its hard constraints, and whether it meets them.

        Each output is taken to be wrong by so many roundings of its sum in the user's columns.
        """
        coef, intercept = model[:-1], model[-1]
        self.W.value = coef * self.scale[:, None] / self.spread
        self.b.value = (intercept + self.centre @ coef - self.offset)[None] / self.spread
        size = np.max(np.abs(self.X) @ np.abs(coef) + np.abs(intercept) + self.logs) / self.spread
        error = roundings * np.finfo(float).eps * size

        def worsened(loss, error, squared):
            return loss + 2 * error * (np.sqrt(np.abs(loss)) + (error if squared else 1))

        squared = self.squared and not isinstance(self.est.objective, ske.TotalVariation)
        value, feasible = self.unit * float(worsened(self.cost.value, error, squared)), True
        for hinge in self.hinges:
            loss = worsened(hinge.loss.value, error * hinge.gain, hinge.squared)
            excess = np.maximum(hinge.unit * loss - hinge.threshold, 0)
            if np.isinf(hinge.gamma):
                feasible &= not excess.any()
            else:
                value += hinge.gamma * hinge.weight @ excess
        return value, feasible

    def upper_bound(self, model):
        """Return an objective that a model attains whatever the rounding, or infinity."""
        value, feasible = self.measure(model, ROUNDINGS)
        return value if feasible else np.inf

    def mended_value(self, model):
        """Return the best upper bound on the way from a model to the one with most room."""
        _, safe = self.room()
        step = 0 if safe is None else safe - model
        return min(self.upper_bound(model + t * step) for t in (0, *np.logspace(-12, 0, 25)))

    def objective_of(self, fitted):
        """Return a fitted estimator's objective, and how much of it may be rounding."""
        model = np.vstack([np.reshape(fitted.coef_, (self.k, -1)).T, fitted.intercept_])
        value, _ = self.measure(model)
        return value, self.measure(model, ROUNDINGS)[0] - value

    def solve(self, solver="CLARABEL"):
        objective, bounds, others = self.cost, [], []
        hinges = [hinge for hinge in self.hinges if len(hinge.rows)]
        for hinge in hinges:
            rows = hinge.rows
            allowed = hinge.threshold[rows] / hinge.unit
            if np.isfinite(hinge.gamma):
                relaxation = cp.Variable(len(rows), nonneg=True)
                objective += hinge.gamma * hinge.unit / self.unit * hinge.weight[rows] @ relaxation
                allowed = allowed + relaxation
            loss, constraints = hinge.stand_in or (hinge.loss, [])
            bounds.append(loss[rows] <= allowed)
            others += constraints
        problem = cp.Problem(cp.Minimize(objective), bounds + others)
        if not _run(problem, solver) or (model := self.model()) is None:
            return Answer(problem.status or "failed")

        answer = Answer(problem.status, self.measure(model)[0], model)
        for hinge, bound in zip(hinges, bounds, strict=True):
            prices = np.zeros(len(hinge.weight))
            prices[hinge.rows] = bound.dual_value * self.unit / hinge.unit
            size = len(hinge.weight if isinstance(hinge.among, slice) else hinge.among)
            total = answer.multipliers.setdefault(hinge.name, np.zeros(size))
            total[hinge.among] += prices / hinge.weight  # Only one side of a row can bind.
        return answer

    def room(self):
        """Return the widest margin by which a model meets every hard constraint, and that model.

        The margin is a share of each row's own bound, or else a tight bound would never leave any.
        """
        slacks = []
        for hinge in self.hinges:
            if np.isinf(hinge.gamma) and len(hinge.rows):
                allowed = hinge.threshold[hinge.rows] / hinge.unit
                size = np.where(allowed > 0, np.minimum(allowed, 1), 1)
                slacks.append((allowed - hinge.loss[hinge.rows], size))
        if not slacks:
            return 1.0, np.zeros((len(self.scale) + 1, self.k))
        margin = cp.Variable()
        bounds = [margin <= 1, cp.abs(self.W) <= 1e4, *(s >= margin * size for s, size in slacks)]
        if not _run(cp.Problem(cp.Maximize(margin), bounds), "CLARABEL") or margin.value is None:
            return np.nan, None
        return min((slack.value / size).min() for slack, size in slacks), self.model()


def _run(problem, solver):
    tight = dict.fromkeys(["tol_gap_abs", "tol_gap_rel", "tol_feas"], 1e-10)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Inaccuracy shows in the status and in the measured value.
        for options in [tight, {}] if solver == "CLARABEL" else [{}]:
            try:
                problem.solve(solver, **options)
                return True
            except cp.SolverError:
                continue
    return False
