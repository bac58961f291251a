"""An audit as text, as a table of numbers, and as a page."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any, Self

from skeverywhere._core.extras import require
from skeverywhere._core.verdict import COLOURS
from skeverywhere.inspection.audit_entry import COLUMNS, ON_DOMAIN, ON_ROWS, Cells, Entry
from skeverywhere.inspection.audit_figure import svg

if TYPE_CHECKING:
    import pandas

NAME = "requirement"
STYLE = f"""
.sk-audit {{font-family: system-ui, sans-serif; line-height: 1.4; max-width: 64em}}
.sk-audit table {{border-collapse: collapse; table-layout: auto; margin: .6em 0}}
.sk-audit table :is(th, td) {{padding: .25em 1.4em .25em 0; text-align: left; vertical-align: top}}
.sk-audit thead th::first-letter {{text-transform: uppercase}}
.sk-audit tbody tr {{border-top: 1px solid #8884}}
.sk-audit :is(th, td, h3, p, li) {{overflow-wrap: break-word}}
.sk-audit h3 {{margin: 1em 0 .3em}}
.sk-audit p {{margin: .4em 0}}
.sk-audit section {{border-top: 1px solid #8888; margin-top: 1.2em; break-inside: avoid}}
.sk-audit section > div {{display: flex; flex-wrap: wrap; gap: .5em 2em; align-items: start}}
.sk-audit section > div > * {{flex: 1 1 22em; min-width: 0; margin: 0}}
.sk-audit :is(section table, figcaption, details) {{font-size: 90%}}
.sk-audit figure {{max-width: 32em}}
.sk-audit figcaption {{opacity: .8}}
.sk-audit pre {{margin: .3em 0; white-space: pre-wrap}}
.sk-audit :is(.good, .open, .bad)::before {{content: "\\25CF\\A0"}}
.sk-audit .good::before {{color: {COLOURS["proved"]}}}
.sk-audit .open::before {{color: {COLOURS["searched"]}}}
.sk-audit .bad::before {{color: {COLOURS["refuted"]}}}
"""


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
    _headings: tuple[str, ...] = (*ON_ROWS, ON_DOMAIN)
    _domains: tuple[tuple[str, Cells], ...] = ()  # Each has a few words, and a table.

    def __reduce__(self) -> tuple[Any, ...]:
        entries = list(map(Entry.as_dict, self._entries))
        return Audit._of_dicts, (self._subject, entries, self._notes, self._headings, self._domains)

    @classmethod
    def _of_dicts(cls, subject: str, entries: list[dict[str, Any]], *others: Any) -> Self:
        return cls(subject, tuple(map(Entry.of_dict, entries)), *others)

    def to_frame(self) -> "pandas.DataFrame":
        """Return the table's numbers, unrounded.

        Returns
        -------
        DataFrame
            A row for each requirement, by name; the error bound is "tolerance". The columns are
            `asks`, `statement` and `gamma`; `train_rows`, `train_violated` and
            `train_max_violation` from the certificate; `test_rows`, `test_violated`, `test_rate`
            and `test_upper_bound` from the held-out rows; and `verdict`, `worst` and `bound` from
            the domain. A refuted requirement has `affected_rows` and `affected_share`; their
            `median_excess` and `max_excess` over what is allowed; and an `example`, which is a
            list of dicts: a row of `X`, and then its changed copies. What does not apply is NaN.
        """
        pd = require("pandas", "Audit.to_frame")
        index = pd.Index([entry.name for entry in self._entries], name=NAME)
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
        rows = [[e.name, *(e.cell(h)[0] for h in self._headings)] for e in self._entries]
        details = []
        for entry in self._entries:
            texts = [f"{entry.name}:", *entry.details()]
            if entry.impact:
                details += [_wrapped(" ".join(texts)), *_aligned(entry.impact.table, "    ")]
                texts = ["  The counterexample:"]
            details.append(_wrapped(" ".join([*texts, *entry.counterexample()])))
        domains = ([_wrapped(words), *_aligned(table)] for words, table in self._domains)
        table = _aligned([[NAME, *self._headings], *rows])
        blocks = [_wrapped(self._subject)], table, details, *domains, map(_wrapped, self._notes)
        return "\n\n".join(filter(None, map("\n".join, blocks)))

    def _repr_html_(self) -> str:
        rows = "\n".join(_summary(entry, self._headings) for entry in self._entries)
        domains = "".join(_tags("p", [words]) + _table(table) for words, table in self._domains)
        parts = [
            f"<h2>Model audit</h2>{_tags('p', [self._subject])}",
            f"<table><thead><tr>{_tags('th', [NAME, *self._headings])}</tr></thead>",
            f"<tbody>{rows}</tbody></table>",
            *map(_section, self._entries),
            f"<section><h3>The domain</h3>{domains}</section>" * bool(domains),
            f"<section><h3>Notes</h3><ul>{_tags('li', self._notes)}</ul></section>",
        ]
        body = "\n".join(parts)
        # The classes keep MathJax away from dollar signs in users' names.
        return (
            f'<div class="sk-audit tex2jax_ignore mathjax_ignore"><style>{STYLE}</style>\n'
            f"{body}</div>"
        )


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 96, subsequent_indent="  ", break_on_hyphens=False)


def _aligned(rows: Cells, indent: str = "") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _tags(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _table(cells: Cells) -> str:
    rows = "".join(f"<tr>{_tags('td', row)}</tr>" for row in cells[1:])
    return f"<table><thead><tr>{_tags('th', cells[0])}</tr></thead><tbody>{rows}</tbody></table>"


def _summary(entry: Entry, headings: Iterable[str]) -> str:
    cells = (f'<td class="{tone}">{escape(text)}</td>' for text, tone in map(entry.cell, headings))
    return f"<tr>{_tags('th', [entry.name])}{''.join(cells)}</tr>"


def _section(entry: Entry) -> str:
    text, figure = _tags("p", entry.details()), ""
    text += _table(entry.impact.table) if entry.impact else ""
    if rows := _tags("pre", entry.counterexample()):
        text += f"<details><summary>The counterexample, in full</summary>{rows}</details>"
    if entry.figure:
        figure = f"<figure>{svg(entry.figure)}{_tags('figcaption', [entry.figure.title])}</figure>"
    return f"<section>{_tags('h3', [entry.name])}<div><div>{text}</div>{figure}</div></section>"
