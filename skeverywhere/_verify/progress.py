"""The progress bar of a long proof."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from skeverywhere._forms.base import Progress

PATIENCE = 2.0  # Seconds before a bar appears.


@contextmanager
def progress_bar(time_limit: float) -> Iterator[Progress]:
    """Yield what a proof reports to. Nothing is written to a file or a pipe."""
    start, bar = time.monotonic(), None
    with ExitStack() as stack:

        def report(n_boxes: int, budget: int) -> None:
            nonlocal bar
            if (elapsed := time.monotonic() - start) >= PATIENCE:
                bar = stack.enter_context(_bar()) if bar is None else bar
                bar.set_postfix_str(f"{n_boxes:,} boxes, {elapsed:.0f} of {time_limit:g} s", False)
                bar.update(min(elapsed / max(time_limit, PATIENCE), 1.0) - bar.n)

        yield report


def _bar() -> Any:
    from tqdm.auto import tqdm  # Here, as it warns in a notebook that has no widgets.

    layout = "proving: |{bar}|{postfix}"
    return tqdm(total=1.0, bar_format=layout, leave=False, disable=None, miniters=0)
