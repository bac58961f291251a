"""scikit-learn's callbacks, which exist from its version 1.9."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from skeverywhere._estimators.attributes import published
from skeverywhere._fitting.result import Predictor
from skeverywhere._fitting.row_fitter import Callback

try:
    from sklearn.callback import CallbackSupportMixin, with_callbacks
except ImportError:

    class CallbackSupportMixin:  # type: ignore[no-redef]
        """Stands in for the mixin, and offers nothing."""

    def with_callbacks(method: Any) -> Any:
        return method


__all__ = ["CallbackSupportMixin", "callback_task", "with_callbacks"]


@contextmanager
def callback_task(estimator: Any, X: Any, y: Any, sample_weight: Any) -> Iterator[Callback | None]:
    """Open a fit's task. Yields a function to call after each iteration, which may ask to stop."""
    if not getattr(estimator, "_skl_callbacks", None):
        yield None
        return
    metadata = None if sample_weight is None else {"sample_weight": sample_weight}
    arguments = {"estimator": estimator, "X": X, "y": y, "metadata": metadata}
    root = estimator._init_callback_context(max_subtasks=None)
    root.call_on_fit_task_begin(**arguments)

    def notify(predictor: Callable[[], Predictor] | None) -> bool:
        attributes = None if predictor is None else lambda: published(predictor())
        step = root.subcontext(task_name="iteration")
        step.call_on_fit_task_begin(**arguments)
        return step.call_on_fit_task_end(**arguments, reconstruction_attributes=attributes)

    yield notify
    root.call_on_fit_task_end(**arguments, reconstruction_attributes={})
