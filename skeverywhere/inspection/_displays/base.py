"""What the displays share: their axes, and labels that show users' names as plain text."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from skeverywhere._core.extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
ABOVE: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "frameon": False}
GUIDE_LINE: dict[str, Any] = {"color": "0.4", "linewidth": 1, "linestyle": (0, (1, 2))}


def short_label(value: Any, digits: int) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)


def steady(limits: tuple[float, float], share: float) -> tuple[float, float]:
    """Run an axis from zero if its ends agree to a share, where it would magnify rounding."""
    start, end = limits
    if abs(end - start) >= share * abs(end):
        return limits
    return (0.0, 1.1 * end) if (end > start) == (end > 0) else (1.1 * end, 0.0)


class Display:
    """Holds what a plot shows, so that it can be drawn again without computing it."""

    ax_: "Axes"

    @classmethod
    def _pyplot(cls) -> Any:
        return require("matplotlib.pyplot", cls.__name__)

    def _open(self, ax: "Axes | None") -> "Axes":
        self.ax_ = self._pyplot().subplots(layout="constrained")[1] if ax is None else ax
        self.figure_ = self.ax_.figure
        return self.ax_

    def _legend(self, entries: Mapping[Any, str], title: str = "", **options: Any) -> None:
        # Named afterwards, since a legend may drop labels that start with an underscore.
        legend = self.ax_.legend(list(entries), ["-"] * len(entries), title=title, **options)
        legend.get_title().set(**PLAIN_TEXT)
        for text, label in zip(legend.get_texts(), entries.values(), strict=True):
            text.set(text=label, **PLAIN_TEXT)
