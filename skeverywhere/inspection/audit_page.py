"""An audit as text, as a table of numbers, and as a page."""

import math
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from skeverywhere._core.certificate import Check
from skeverywhere._core.digits import rounded_up
from skeverywhere._core.extras import require
from skeverywhere._core.verdict import COLOURS, Verdict
from skeverywhere._table.columns import is_frame, records
from skeverywhere.inspection.guarantees import ViolationBound

if TYPE_CHECKING:
    import pandas

HEADINGS = ("requirement", "kind", "training rows", "held-out rows", "new rows", "whole domain")
COLUMNS = (
    *("asks", "gamma", "train_rows", "train_violated", "train_max_violation"),
    *("test_rows", "test_violated", "test_rate", "test_upper_bound", "verdict", "worst"),
)
ABSENT = "-"
STYLE = f"""
.sk-audit {{font-family: system-ui, sans-serif; line-height: 1.4; max-width: 64em}}
.sk-audit table {{border-collapse: collapse; table-layout: auto; width: 100%}}
.sk-audit table :is(th, td) {{padding: .5em .7em .2em; text-align: left; vertical-align: top}}
.sk-audit thead th::first-letter {{text-transform: uppercase}}
.sk-audit tbody {{border-top: 1px solid #8886; break-inside: avoid}}
.sk-audit tbody :is(th, [colspan]), .sk-audit :is(p, li) {{overflow-wrap: anywhere}}
.sk-audit tbody [colspan] {{font-size: 90%; opacity: .8; padding: 0 .78em .6em}}
.sk-audit td[class] {{white-space: nowrap}}
.sk-audit pre {{margin: .3em 0; white-space: pre-wrap}}
.sk-audit :is(.good, .open, .bad)::before {{content: "\\25CF\\A0"}}
.sk-audit .good::before {{color: {COLOURS["proved"]}}}
.sk-audit .open::before {{color: {COLOURS["searched"]}}}
.sk-audit .bad::before {{color: {COLOURS["refuted"]}}}
"""
TONES = {"proved": "good", "searched": "open", "refuted": "bad"}


class Entry(NamedTuple):
    """One requirement. Those on rows have a check, and those on the domain a verdict."""

    name: str
    asks: str
    gamma: float
    quantity: str = ""
    check: Check | None = None
    held_out: ViolationBound | None = None
    verdict: Verdict | None = None

    def cells(self) -> list[tuple[str, str]]:
        """Return the text under each heading but the first, and its tone."""
        check, held_out, verdict = self.check, self.held_out, self.verdict
        is_hard, absent = math.isinf(self.gamma), (ABSENT, "")

        def count(found: Check | ViolationBound) -> tuple[str, str]:
            tone = ("bad" if is_hard else "open") if found.n_violated else "good"
            return f"{found.n_violated:,} of {found.n_rows:,} violate", tone

        return [
            ("hard" if is_hard else "soft", ""),
            count(check) if check else absent,
            count(held_out) if held_out else absent,
            (f"at most {held_out._percent}", "") if held_out else absent,
            (verdict.status, TONES[verdict.status]) if verdict else absent,
        ]

    def details(self) -> str:
        sentences = [f"Asks for {self.asks}."]
        if self.check and self.check.name is not None:
            sentences.append(f"It bounds the {self.quantity}.")
        if math.isfinite(self.gamma):
            sentences.append(f"Training may violate it, at the price gamma={self.gamma:g}.")
        if self.check and self.check.n_violated:
            worst = rounded_up(self.check.max_violation, 4)
            sentences.append(f"The worst training row is over by {worst:g}.")
        if self.check and not self.held_out:
            sentences.append("It concerns its own cases only.")
        if (verdict := self.verdict) and (
            verdict.reason or verdict.about or verdict.reach != "domain"
        ):
            found = repr(verdict).removesuffix(".")
            sentences.append(f"{found[0].upper()}{found[1:]}.")
        return " ".join(sentences)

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
            (self.verdict, ["status", "worst"]),
        )
        return tuple(getattr(part, name, math.nan) for part, names in parts for name in names)


@dataclass(frozen=True, repr=False)
class Audit:
    """The result of :func:`~skeverywhere.audit`. It prints as a table, and so shows in a notebook.

    Examples
    --------
    >>> from skeverywhere import PointwiseConstrainedRegressor, audit
    >>> model = PointwiseConstrainedRegressor(1).fit([[0], [1], [2]], [0, 1, 2])
    >>> report = audit(model, [[0.5], [1.5]], [0.5, 4])
    >>> report.to_frame()[["train_violated", "test_violated"]]
                 train_violated  test_violated
    requirement
    tolerance                 0              1
    """

    _subject: str
    _entries: tuple[Entry, ...]
    _notes: tuple[str, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        """Store the entries as dicts, since their classes are private."""
        entries = [e._asdict() | {"check": e.check and e.check._asdict()} for e in self._entries]
        return Audit._of_dicts, (self._subject, entries, self._notes)

    @classmethod
    def _of_dicts(cls, subject: str, entries: list[dict[str, Any]], notes: tuple[str, ...]) -> Self:
        made = (Entry(**e)._replace(check=e["check"] and Check(**e["check"])) for e in entries)
        return cls(subject, tuple(made), notes)

    def to_frame(self) -> "pandas.DataFrame":
        """Return the table's numbers, unrounded.

        Returns
        -------
        DataFrame
            A row for each requirement, by name; the error bound is "tolerance". The columns are
            `asks` and `gamma`; `train_rows`, `train_violated` and `train_max_violation` from the
            certificate; `test_rows`, `test_violated`, `test_rate` and `test_upper_bound` from the
            held-out rows; and `verdict` and `worst` from the domain. What does not apply is NaN.
        """
        pd = require("pandas", "Audit.to_frame")
        index = pd.Index([entry.name for entry in self._entries], name=HEADINGS[0])
        return pd.DataFrame([entry.record() for entry in self._entries], index, COLUMNS)

    def to_html(self) -> str:
        """Return the audit as a page that needs no other file and runs no script.

        Returns
        -------
        str
            An HTML document. It is ASCII, so a file of any common encoding holds it.
        """
        page = (
            '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>Model audit'
            '</title><meta name="viewport" content="width=device-width"></head>\n'
            f'<body style="margin:2em">{self._repr_html_()}</body></html>\n'
        )
        return page.encode("ascii", "xmlcharrefreplace").decode()

    def __repr__(self) -> str:
        rows = [HEADINGS, *((e.name, *(text for text, _ in e.cells())) for e in self._entries)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        details = [
            _wrapped(" ".join([f"{entry.name}:", entry.details(), *entry.counterexample()]))
            for entry in self._entries
        ]
        blocks = [_wrapped(self._subject)], table, details, map(_wrapped, self._notes)
        return "\n\n".join(filter(None, map("\n".join, blocks)))

    def _repr_html_(self) -> str:
        bodies = "\n".join(map(_table_body, self._entries))
        # The classes keep MathJax away from dollar signs in users' names.
        return (
            f'<div class="sk-audit tex2jax_ignore mathjax_ignore"><style>{STYLE}</style>\n'
            f"<h2>Model audit</h2>{_tags('p', [self._subject])}\n"
            f"<table><thead><tr>{_tags('th', HEADINGS)}</tr></thead>\n{bodies}</table>\n"
            f"<ul>{_tags('li', self._notes)}</ul></div>"
        )


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 96, subsequent_indent="  ", break_on_hyphens=False)


def _tags(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _table_body(entry: Entry) -> str:
    cells = "".join(f'<td class="{tone}">{escape(text)}</td>' for text, tone in entry.cells())
    details = escape(entry.details()) + _tags("pre", entry.counterexample())
    return (
        f"<tbody><tr>{_tags('th', [entry.name])}{cells}</tr>\n"
        f'<tr><td colspan="{len(HEADINGS)}">{details}</td></tr></tbody>'
    )
