"""The parts of the two estimators' docstrings that are the same."""

from typing import TypeVar

T = TypeVar("T", bound=type)

_SHARED = {
    "gamma": """gamma : float or "auto", default="auto"
    The cap on each row's multiplier, and so the price of a unit of loss above the bound. 0 gives
    the ordinary fit, and `np.inf` makes the bound hard. It is not a kernel coefficient. "auto" is
    5, with one exception. If `tolerance` is "auto" too, and there are `constraints` or the loss is
    "poisson", "gamma" or a `Quantile`, there is no error bound.
tolerance_quantile : float, default=0.95
    The quantile of an ordinary fit's training errors that `tolerance="auto"` takes. On fewer than
    20 rows, the default is the largest error, which constrains nothing.""",
    "model": """model : str, model, torch.nn.Module or estimator, default="linear"
    "linear", "spline", "kernel", "mlp", "boosting", their configurable forms, :class:`Polynomial`,
    a network, or a scikit-learn estimator whose `fit` takes `sample_weight`. A copy is trained.""",
    "parameters": """alpha : float or "auto", default="auto"
    The objective includes alpha/2 times the squared norm of the weights, without the intercept.
    "auto" is 1e-4 on standardised columns and a standardised loss, so that no unit changes the
    fit. Splines, polynomials, boosting and wrapped estimators do not take it.
fit_intercept : bool, default=True
    Whether a linear, polynomial or kernel model has an intercept.
preprocessor : transformer, default=None
    Fitted as a `Pipeline` step is. Tolerances, constraints and objectives see the rows before it.
objective : StayClose, TotalVariation or callable, default=None
    What to minimise in place of the mean loss. A callable is as for `loss`.
constraints : dict of {str: constraint}, default=None
    Further requirements by name. On rows: :class:`Invariance`, :class:`Monotonic`,
    :class:`RequiredCases`, :class:`LinearConstraint` and :class:`CustomConstraint`. On the whole
    domain: :class:`Increasing`, :class:`Decreasing`, :class:`Slope`, :class:`Convex`,
    :class:`Concave`, :class:`Bounded`, :class:`Indifferent` and :class:`Approximates`.
solver : str, Adam, LBFGS or Reweight, default="auto"
    "newton", "lbfgs", "adam", "reweight", "boost", or one's configurable form. "auto" takes the
    first that suits the model and the problem. Only "newton" proves optimality.
tol : float, default=1e-8
    The relative duality gap at which a fit is "optimal". It is not the bound on the error.
max_iter : int, default=None
    The limit on Newton steps, epochs or rounds. None takes the solver's default.
warm_start : bool, default=False
    Whether to start from the previous fit's model, and from its multipliers if the rows are
    the same.
device : str or torch.device, default="auto"
    Where to fit. "auto" takes an accelerator for a large fit, if there is one that the solver can
    use. Predictions run on the CPU.
distributed : bool, default=False
    Whether each rank of the `torch.distributed` process group passes `fit` a shard of the rows.
    All ranks get the same model and certificate, and the multipliers of their own rows.
    A `preprocessor` is fitted on the first rank's shard alone. The rows of `RequiredCases` and
    `StayClose` count as shards too: give each rank its part, or every rank all of them.
random_state : int or RandomState, default=None
    The seed of networks, trees, landmarks, and wrapped estimators that have none.
verbose : int, default=0
    1 shows a progress bar.
domain : Box, default=None
    Where requirements such as :class:`Increasing` must hold, and what a :class:`Spline` or
    :class:`Polynomial` spans. A column that it does not name takes the training rows' values.""",
    "attributes": """dual_coef_ : ndarray of shape (n_samples,)
    Each training row's multiplier, in [0, `gamma_`]. With no other objective or constraint,
    `1 + dual_coef_` is the row's weight in an ordinary fit that gives the same model. With a
    tolerance for each target, it is the largest of the row's multipliers.
tolerance_ : float, or ndarray of shape (n_samples,) or (n_samples, n_outputs)
    The tolerance that was used; infinite where there is no bound.
gamma_ : float
    The gamma that was used; 0 where "auto" sets no bound.
violation_ : ndarray of shape (n_samples,)
    :meth:`violation` on the training rows.
certificate_ : Certificate
    What the fit has proved.
constraints_ : dict of {str: Bunch}
    Each extra constraint's `dual_coef_` and `violation_`, for its own rows. With a list of
    transforms, `dual_coef_` has a column for each. A requirement on the domain has `points_`, the
    raw points at which it binds, and their `dual_coef_`: what the objective would save for each
    unit by which the limit is loosened there.
model_ : object
    The fitted model, on the CPU.
history_ : dict of {str: ndarray}
    Diagnostics of each iteration, as columns.
n_iter_ : int
    The iterations of the constrained fit.
device_ : str
    The device on which the model was fitted.
n_features_in_ : int
    The number of raw columns.
feature_names_in_ : ndarray of str
    Their names, where `X` had string names.""",
}


def with_shared_docs(cls: T) -> T:
    """Fill the lines of a class's docstring that read `{name}`."""
    lines = []
    for line in (cls.__doc__ or "").splitlines():
        indent, name = line[: len(line) - len(line.lstrip())], line.strip()
        shared = _SHARED.get(name[1:-1]) if name.startswith("{") else None
        lines += [indent + part for part in shared.splitlines()] if shared else [line]
    cls.__doc__ = "\n".join(lines)
    return cls
