"""What an audit says of one requirement."""

import math
from typing import Any, NamedTuple, Self

from skeverywhere._core.certificate import Check
from skeverywhere._core.digits import rounded_up
from skeverywhere._core.verdict import Verdict
from skeverywhere._table.columns import is_frame, records
from skeverywhere.inspection._displays.requirement import RequirementDisplay
from skeverywhere.inspection.guarantees import ViolationBound

ON_ROWS = ("kind", "training rows", "held-out rows", "new rows")
ON_DOMAIN, AFFECTED = "whole domain", "rows affected"
COLUMNS = (
    *("asks", "gamma", "train_rows", "train_violated", "train_max_violation"),
    *("test_rows", "test_violated", "test_rate", "test_upper_bound", "verdict", "worst", "bound"),
    *("affected_rows", "affected_share", "median_excess", "max_excess", "example", "statement"),
)
TONES = {"proved": "good", "searched": "open", "refuted": "bad"}

Cells = list[list[str]]  # A table of text, with its headings first.


class Impact(NamedTuple):
    """What a refuted requirement does to real rows."""

    n_rows: int  # That were examined.
    n_affected: int
    median_excess: float
    max_excess: float
    words: str
    example: list[dict[Any, Any]]  # A real row, and then its changed copies. It may be empty.
    table: Cells  # The same or else the verdict's rows, with the model's predictions.

    @property
    def share(self) -> float:
        return self.n_affected / self.n_rows


class Entry(NamedTuple):
    """One requirement. Those on rows have a check, and those on the domain a verdict."""

    name: str
    asks: str
    gamma: float
    quantity: str = ""
    check: Check | None = None
    held_out: ViolationBound | None = None
    verdict: Verdict | None = None
    statement: str = ""  # What it asks, in plain words.
    needs_targets: bool = False  # Whether its held-out rows went unchecked for want of them.
    impact: Impact | None = None
    figure: RequirementDisplay | None = None

    def as_dict(self) -> dict[str, Any]:
        """Replace the private classes, which a pickle must not name."""
        parts = {"check": self.check, "impact": self.impact}
        return self._asdict() | {key: part and part._asdict() for key, part in parts.items()}

    @classmethod
    def of_dict(cls, fields: dict[str, Any]) -> Self:
        kinds = {"check": Check, "impact": Impact}
        made = {key: kind(**fields[key]) for key, kind in kinds.items() if fields.get(key)}
        return cls(**fields | made)

    def cell(self, heading: str) -> tuple[str, str]:
        """Return the text under a heading, and its tone."""
        check, held_out, verdict, impact = self.check, self.held_out, self.verdict, self.impact
        is_hard = math.isinf(self.gamma)

        def count(found: Check | ViolationBound) -> tuple[str, str]:
            tone = ("bad" if is_hard else "open") if found.n_violated else "good"
            return f"{found.n_violated:,} of {found.n_rows:,} violate", tone

        cells = (
            ("hard" if is_hard else "soft", ""),
            check and count(check),
            held_out and count(held_out),
            held_out and (f"at most {held_out._percent}", ""),
            verdict and (verdict.status, TONES[verdict.status]),
            impact and (f"{impact.n_affected:,} of {impact.n_rows:,} ({impact.share:.1%})", ""),
        )
        return cells[(*ON_ROWS, ON_DOMAIN, AFFECTED).index(heading)] or ("-", "")

    def details(self) -> list[str]:
        """Return a few paragraphs: what is asked, and then what was found."""
        asked = [f"Requires that {self.statement}." if self.statement else f"Asks for {self.asks}."]
        if self.check and self.check.name is not None and not self.statement:
            asked.append(f"It bounds the {self.quantity}.")
        if math.isfinite(self.gamma):
            asked.append(f"Training may violate it, at the price gamma={self.gamma:g}.")
        if self.check and self.check.n_violated:
            worst = rounded_up(self.check.max_violation, 4)
            asked.append(f"The worst training row is over by {worst:g}.")
        if self.needs_targets:
            asked.append("The held-out rows have no targets to check it against.")
        elif self.check and not self.held_out:
            asked.append("It concerns its own cases only.")
        paragraphs = [" ".join(asked)]
        if (verdict := self.verdict) and (
            self.statement or verdict.reason or verdict.about or verdict.reach != "domain"
        ):
            found = repr(verdict).removesuffix(".")
            paragraphs.append(f"{found[0].upper()}{found[1:]}.")
        return [*paragraphs, self.impact.words] if self.impact else paragraphs

    def counterexample(self) -> list[str]:
        """Return the rows that refute it, with every column and digit."""
        if self.verdict is None or self.verdict.status != "refuted":
            return []
        rows = self.verdict.rows
        return list(map(str, records(rows) if is_frame(rows) else rows.tolist()))

    def record(self) -> tuple[Any, ...]:
        parts = (
            (self, ["asks", "gamma"]),
            (self.check, ["n_rows", "n_violated", "max_violation"]),
            (self.held_out, ["n_rows", "n_violated", "violation_rate", "upper_bound"]),
            (self.verdict, ["status", "worst", "bound"]),
            (self.impact, ["n_affected", "share", "median_excess", "max_excess", "example"]),
            (self, ["statement"]),
        )
        return tuple(getattr(part, name, math.nan) for part, names in parts for name in names)
