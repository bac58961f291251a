"""What a repair must meet. Each demand gathers inequalities once the model is seen to break it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from skeverywhere._forms.base import Form
from skeverywhere._forms.claim import Indifference
from skeverywhere._repair.cases import Limits
from skeverywhere._repair.unknowns import Inequalities, Unknowns
from skeverywhere._verify.probes.base import Probe, Subject
from skeverywhere._verify.probes.swap import Swap

ROUNDS_AT_A_MARGIN = 25  # Of cuts, after which the next margin is taken.
ROUGHNESS = 0.25
CASE_SHARE = 0.1  # A case needs less of a margin than a proof does.


class Version(NamedTuple):
    """A model in its own class, as read back from there."""

    model: Any
    subject: Subject
    scores: Callable[[Any], np.ndarray] | None = None  # f, on raw rows.


class Demand(ABC):
    """Part of a named constraint."""

    may_conflict = False  # Whether it has gathered inequalities that a constant would break.

    def __init__(self, name: str) -> None:
        self.name, self._turn = name, 0
        self._parts: list[Inequalities] = []

    @abstractmethod
    def is_met(self, version: Version) -> bool:
        """Say whether it is proved of a model."""

    @abstractmethod
    def tighten(self, unknowns: Unknowns) -> None:
        """Ask for more, after `is_met` has said no."""

    def search(self, form: Form, unknowns: Unknowns) -> bool:
        """Ask for more if a quick search finds a failure, and say so."""
        return False

    def inequalities(self, unknowns: Unknowns, *, bare: bool = False) -> Inequalities:
        every = Inequalities.joined([unknowns.none(), *self._parts])
        return every if bare else every.inside(self._margins(unknowns)[self._turn])

    def blamed(self, rows: np.ndarray) -> np.ndarray:
        """Return the cases behind some of its inequalities."""
        return rows[:0]

    def _margins(self, unknowns: Unknowns) -> list[float]:
        return [margin for margin in unknowns.margins if margin]

    def _widen(self, unknowns: Unknowns, reason: str) -> None:
        self._turn += 1
        if self._turn == len(self._margins(unknowns)):
            raise ValueError(f"Constraint {self.name!r} could not be proved of the copy: {reason}")


class Sloping(Demand):
    """A direction, or a limit on a slope."""

    def __init__(self, name: str, probe: Probe) -> None:
        super().__init__(name)
        self._probe = probe

    def is_met(self, version: Version) -> bool:
        self._attempt = self._probe.prove(version.subject)
        return self._attempt.proved

    def tighten(self, unknowns: Unknowns) -> None:
        assert self._probe.claim is not None
        if self._parts:
            self._widen(unknowns, self._attempt.reason)
        self._parts = self._parts or [unknowns.implying(self._probe.claim)]

    def _margins(self, unknowns: Unknowns) -> list[float]:
        return list(unknowns.margins)  # With none, a coefficient becomes exactly zero.


class Swapping(Demand):
    """A limit on the effect of some columns. Pairs of rows that exceed it become cuts."""

    def __init__(self, name: str, probe: Swap) -> None:
        super().__init__(name)
        self._probe, self._claim = probe, Indifference(probe.weights, probe.axes, probe.limit)
        self._is_flat, self._excess = False, 0.0

    def is_met(self, version: Version) -> bool:
        self._form, self._attempt = version.subject.form, self._probe.prove(version.subject)
        return self._attempt.proved

    def tighten(self, unknowns: Unknowns) -> None:
        if self._is_flat:
            self._turn = len(self._margins(unknowns)) - 1
            self._widen(unknowns, self._attempt.reason)
        if self._claim.limit:
            found = [unknowns.suspects(self._form, self._claim), self._attempt.witnesses]
            pairs = np.concatenate([each for each in found if each is not None])
            if self._cut(self._form, pairs, unknowns, 1 - self._margins(unknowns)[self._turn] / 4):
                return
        self._give_way(unknowns)

    def search(self, form: Form, unknowns: Unknowns) -> bool:
        if self._is_flat or not self._parts:
            return False
        return self._cut(form, unknowns.suspects(form, self._claim), unknowns, 1.0)

    def inequalities(self, unknowns: Unknowns, *, bare: bool = False) -> Inequalities:
        """While the worst pair is far beyond the limit, the cuts need to be met only roughly."""
        if bare and self._is_flat and self._claim.limit:  # No effect at all is more than it asks.
            return Inequalities.joined([unknowns.none(), *self._parts[:-1]])
        found = super().inequalities(unknowns, bare=bare)
        rough = ROUGHNESS * self._excess * (found.sizes > 0) * (not bare)
        return found._replace(sizes=np.maximum(found.sizes, rough))

    def _cut(self, form: Form, pairs: np.ndarray, unknowns: Unknowns, share: float) -> bool:
        """If any pair exceeds a share of the limit, add all those that are beyond the aim."""
        self._excess = 0.0
        if not len(pairs):
            return False
        weights, limit, exactly = self._claim.weights, self._claim.limit, unknowns.inputs_at
        ends = unknowns.at(exactly(np.concatenate(pairs)), weights)
        rows = ends[1::2] - ends[::2]
        changes = rows @ unknowns.values_of(form)
        if not changes.max() > share * limit:
            return False
        self._excess = changes.max() - limit
        _, distinct = np.unique(changes, return_index=True)
        kept = distinct[changes[distinct] > limit * (1 - self._margins(unknowns)[self._turn] / 2)]
        self._parts.append(Inequalities(rows[kept], *np.full((2, len(kept)), limit)))
        if not len(self._parts) % ROUNDS_AT_A_MARGIN:
            self._give_way(unknowns)
        return True

    def _give_way(self, unknowns: Unknowns) -> None:
        """Leave the proof more room, and in the end remove the columns' effect altogether."""
        if self._claim.limit and self._turn + 1 < len(self._margins(unknowns)):
            self._turn += 1
        else:
            self._parts.append(unknowns.ignoring(self._claim))
            self._is_flat = True


class Cases(Demand):
    """Limits on the outputs at some raw rows, which give the form these inputs."""

    def __init__(self, name: str, X: Any, inputs: np.ndarray, limits: Limits) -> None:
        super().__init__(name)
        self._X, self._inputs, self._limits = X, inputs, limits
        self._gathered = np.empty(0, dtype=int)
        self._every: Inequalities | None = None

    def is_met(self, version: Version) -> bool:
        assert version.scores is not None
        cases, weights, limits, _ = self._limits
        outputs = np.reshape(version.scores(self._X), (len(self._inputs), -1))
        sums = (outputs[cases] * weights).sum(axis=1)
        # A lead of exactly zero would leave the class to a tie.
        self._is_broken = ~np.where(limits == 0, sums < 0, sums <= limits)
        return not self._is_broken.any()

    def tighten(self, unknowns: Unknowns) -> None:
        if not self._gather(self._is_broken, unknowns):
            self._widen(unknowns, "the model rounds by more than the tolerance. Widen it.")

    def search(self, form: Form, unknowns: Unknowns) -> bool:
        rows, limits, _ = self._stated(unknowns)
        return self._gather(rows @ unknowns.values_of(form) > limits, unknowns)

    def blamed(self, rows: np.ndarray) -> np.ndarray:
        return np.unique(self._limits.cases[self._gathered[rows]])

    def _stated(self, unknowns: Unknowns) -> Inequalities:
        if self._every is None:
            cases, weights, limits, sizes = self._limits
            sizes = CASE_SHARE * np.minimum(sizes, unknowns.spread)
            self._every = Inequalities(unknowns.at(self._inputs[cases], weights), limits, sizes)
        return self._every

    def _gather(self, is_broken: np.ndarray, unknowns: Unknowns) -> bool:
        if len(new := np.setdiff1d(np.flatnonzero(is_broken), self._gathered)):
            rows, limits, sizes = self._stated(unknowns)
            self._parts.append(Inequalities(rows[new], limits[new], sizes[new]))
            self._gathered, self.may_conflict = np.r_[self._gathered, new], True
        return bool(len(new))


def demand_of(name: str, probe: Probe) -> Demand:
    return Swapping(name, probe) if isinstance(probe, Swap) else Sloping(name, probe)
