"""The record of a solve: its history, its progress bar and its callbacks."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from skeverywhere._core.problem import Function

Observer = Callable[[Callable[[], Function] | None], bool]
SHOWN = ("objective", "gap", "n_violated", "n_points", "n_boxes")


class Monitor:
    """Receives a solver's reports."""

    def __init__(self, title: str, verbose: bool, observer: Observer | None = None) -> None:
        self._records: list[dict[str, float]] = []
        self._observer = observer
        self._bar: Any = None
        if verbose:
            from tqdm.auto import tqdm  # Here, as it warns in a notebook that has no widgets.

            layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
            self._bar = tqdm(desc=title, total=100, bar_format=layout)

    def __call__(
        self, record: dict[str, float], done: float, function: Callable[[], Function] | None = None
    ) -> bool:
        self._records.append(record)
        if self._bar is not None:
            shown = {key: record[key] for key in SHOWN if key in record}
            self._bar.set_postfix(iteration=len(self._records), **shown, refresh=False)
            self._bar.update(max(int(100 * min(done, 1.0)) - self._bar.n, 0))
        return self._observer is not None and self._observer(function)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *details: Any) -> None:
        if self._bar is not None:
            if error_type is None:
                self._bar.update(100 - self._bar.n)
            self._bar.close()

    def history(self) -> dict[str, np.ndarray]:
        """Return the records as columns, with NaN where an iteration did not report one."""
        keys = dict.fromkeys(key for record in self._records for key in record)
        return {key: np.array([row.get(key, np.nan) for row in self._records]) for key in keys}
