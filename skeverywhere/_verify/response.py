"""What a model's outputs stand for, and the words for them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from skeverywhere._core.link import IDENTITY, Link
from skeverywhere._core.tasks import Task


class Quantity(NamedTuple):
    """A combination of the outputs."""

    weights: np.ndarray
    detail: str = ""  # Which class or target it is of, if there are several.


class Response(NamedTuple):
    """Outputs are predictions before their link, or for a classifier the scores of its classes."""

    n_outputs: int
    link: Link = IDENTITY  # For two classes, it may give the probability of the second.
    labels: Sequence[Any] = ()
    score: str = "log odds"  # What a classifier's output is.
    are_probabilities: bool = False  # Whether there is one output for each class, which is that.

    @classmethod
    def of(cls, task: Task) -> Self:
        return cls(task.n_outputs, task.response_link, task.labels)

    def position(self, label: Any, asker: str) -> int:
        """Find the class that a requirement is about. Of two, it is the second by default."""
        if label is None and len(self.labels) == 2:
            return 1
        if label not in self.labels:
            raise ValueError(
                f"{asker} needs the class that it is about: pass label=, one of "
                f"{list(self.labels)}; got {label!r}."
            )
        return self.labels.index(label)

    def quantities(self, label: Any, asker: str) -> list[Quantity]:
        """Return what a requirement applies to: each target, or a class's lead over each rival."""
        outputs = np.eye(self.n_outputs)
        if not self.labels:
            if label is not None:
                raise ValueError(f"In regression, {asker} takes no label.")
            details = [f"of target {k}" for k in range(len(outputs))] if outputs[1:].size else [""]
            return list(map(Quantity, outputs, details))
        if self.are_probabilities and label is None and len(self.labels) > 2:
            return [
                Quantity(w, f"of class {c!r}") for w, c in zip(outputs, self.labels, strict=True)
            ]
        k = self.position(label, asker)
        own = f"of class {self.labels[k]!r}"
        if self.are_probabilities or len(self.labels) == 2:
            weights = (
                outputs[k] if self.are_probabilities else outputs[-1] - outputs[:-1].sum(axis=0)
            )
            return [Quantity(weights if k or self.are_probabilities else -weights, own)]
        rivals = (j for j in range(len(outputs)) if j != k)
        return [
            Quantity(outputs[k] - outputs[j], f"{own} against class {self.labels[j]!r}")
            for j in rivals
        ]

    def noun(self, *, linked: bool) -> str:
        """Name an output, or what the link makes of it."""
        if linked:
            return "probability" if self.labels else "prediction"
        return self.score if self.labels else self.link.output

    @property
    def directed_noun(self) -> str:
        """Name the plainest thing that rises and falls with an output."""
        has_link = len(self.labels) == 2 and self.score == "log odds"
        return self.noun(linked=has_link or not self.labels)

    def about(self, label: Any, asker: str, *, linked: bool) -> str:
        """Name all that a requirement applies to. A plain prediction needs no words."""
        noun, (first, *others) = self.noun(linked=linked), self.quantities(label, asker)
        if not self.labels:
            return "" if noun == "prediction" else f"the {noun}"
        if not others:
            return f"the {noun} {first.detail}"
        if self.are_probabilities:
            return f"the {noun} of each class"
        return f"the {noun} of class {label!r} against each other class"
