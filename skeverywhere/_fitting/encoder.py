"""The one way from raw rows to a model's inputs."""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from skeverywhere._core.group import Group
from skeverywhere._core.rows import DenseRows, Rows, Table, is_numeric_array
from skeverywhere._core.sklearn_private import num_samples
from skeverywhere._core.tasks import Task
from skeverywhere._fitting.beyond import clamped_columns, intervals_and_sets, with_origin, with_room
from skeverywhere._fitting.domain import (
    claims_of,
    collapsed,
    completed,
    domain_of_rows,
    flat_columns,
    holding,
    ignored_columns,
    image,
    spanned,
    with_learned_labels,
)
from skeverywhere._fitting.inputs import raw_rows
from skeverywhere._fitting.preprocessing import differs, fit_clone, seeded
from skeverywhere._fitting.spec import Spec, Transformer
from skeverywhere._models.base import Model
from skeverywhere._readers.categories import encoded_columns, with_columns_selected
from skeverywhere._readers.steps import transformed
from skeverywhere._table.clamping import Clamping
from skeverywhere._table.columns import column_names, is_frame
from skeverywhere._table.domain import Domain
from skeverywhere._table.frames import concatenate, without_dictionaries
from skeverywhere._table.header import check_columns
from skeverywhere._table.labels import check_labels, new_labels
from skeverywhere._table.storing import Storing
from skeverywhere._verify.prover import Prover
from skeverywhere.box import Box
from skeverywhere.objectives import StayClose
from skeverywhere.requirements import Approximates, Indifferent

HELD_BEHIND_STEPS = (
    "a column is left out of the model behind a Pipeline's steps; passing them as preprocessor= "
    "would allow a proof"
)


@dataclass(frozen=True, eq=False)
class Encoder:
    """A fitted preprocessor, and the layout of the raw rows that it was fitted on."""

    model: Model
    preprocessor: Transformer | None
    layout: str
    columns: Mapping[str, object]  # scikit-learn's n_features_in_ and feature_names_in_.
    domain: Domain | None = None  # Of the raw rows, if the model or a requirement uses it.
    inputs: Domain | None = None  # Of the preprocessed rows, for a model that reads coordinates.
    held: Mapping[int, Any] = field(default_factory=dict)  # Columns that must have no effect.
    limits: Box | None = None  # Outside it, predictions come with a warning.
    stored: Domain | None = None  # The preprocessor gets rows as this stores them.
    encoded: tuple[int, ...] = ()  # The columns that it takes for categories.
    clamped: tuple[int, ...] = ()  # The columns whose numbers are moved into the domain.
    ignored: tuple[int, ...] = ()  # Those that are held even where they are missing.

    @classmethod
    def fit(
        cls,
        spec: Spec,
        X: Table,
        y: np.ndarray,
        sample_weight: np.ndarray | None,
        task: Task,
        group: Group,
    ) -> tuple[Self, Rows, Rows]:
        """Return the encoder, its rows for `X`, and the rows to learn from.

        Those are the same object, unless the preprocessor's `fit_transform` differs from its
        `transform`, as that of a target encoder does to hide each row's own target.
        """
        model = copy.copy(spec.model)
        encoder = cls(model, None, _layout(X, model), _columns(X, model))
        others = list(encoder._other_rows(spec))
        seen = domain_of_rows(spec, X, sample_weight, others, group)
        keeps_domain = seen is not None and bool(spec.requirements or model._reads_domain)
        if spec.preprocessor is not None and model._is_tabular:
            encoder = encoder._storing(spec.preprocessor, X, seen if keeps_domain else None, group)
        output = None
        if spec.preprocessor is not None:
            fitted = None
            if group.rank == 0:
                raw, *data = _with_reference_rows(spec.objective, model, X, y, sample_weight)
                step = spec.preprocessor
                step = step if encoder.stored is None else with_columns_selected(step, X)
                raw = transformed(encoder.steps, without_dictionaries(raw))
                with seeded(spec.seed) if spec.is_seeded else nullcontext():
                    fitted, output = fit_clone(step, raw, *data)
            # Every rank must use the same features.
            encoder = replace(encoder, preprocessor=group.gather(fitted)[0])
        domain = None if seen is None else completed(spec.box, seen, encoder.steps)
        if seen is not None and keeps_domain:
            encoder = replace(encoder, domain=domain)._for_requirements(spec, seen, task)
        table = encoder._preprocessed(X)
        if (n_rows := num_samples(table)) != len(y):
            raise ValueError(
                f"The preprocessor must keep every row: it made {n_rows:,} rows of {len(y):,}."
            )
        is_cross_fitted = group.gather(encoder._is_cross_fitted(X, table, output))[0]
        if model._reads_domain:
            # A spline's knots end where its requirements do, and it goes on safely from there.
            inside = encoder._all_clamped() if spec.requirements and spec.box else encoder
            known = table if inside is encoder else inside._preprocessed(X)
            inputs = inside._input_domain(known, sample_weight, others, spec.box, seen, group)
            encoder = replace(encoder, inputs=inputs)
        if len(layouts := set(group.gather(encoder.layout))) > 1:
            raise ValueError(f"The ranks hold different columns: {' and '.join(sorted(layouts))}.")
        rows = encoder._rows(table)
        if not is_cross_fitted:
            return encoder, rows, rows
        learned = output if group.rank == 0 else table  # It has not seen the other ranks' targets.
        return encoder, rows, encoder._rows(learned).subset(slice(n_rows))  # Without a reference's.

    def _for_requirements(self, spec: Spec, seen: Domain, task: Task) -> Self:
        """Hold and clamp the columns that need it."""
        assert self.domain is not None
        domain = self.domain
        claims, model = claims_of(spec, domain, task), self.model
        has_directions = any(claim.is_direction for claim in claims)
        is_read = not (
            has_directions and self.steps and isinstance(self.prover(domain).readout, str)
        )
        asked = claims_of(spec, with_room(domain), task)
        has_swaps = any(
            isinstance(r, Indifferent) and r.tolerance for r in spec.requirements.values()
        )
        clamped = clamped_columns(
            model, domain, asked, self.encoded, is_read=is_read, has_swaps=has_swaps
        )
        if clamped and model._meets_origin and not (spec.intercept or self.steps):
            domain = completed(spec.box, with_origin(seen), ())
        is_tamed = has_directions or any(claim.order == 0 for claim in claims)
        is_tamed &= not any(isinstance(each, Approximates) for each in spec.requirements.values())
        limits = spec.box if model._warns_outside_domain and not is_tamed else None
        ignored = ignored_columns(spec, domain, task)
        held = flat_columns(spec, domain, claims, ignored)
        clamped = tuple(j for j in clamped if j not in held)
        return replace(
            self, domain=domain, held=held, limits=limits, clamped=clamped, ignored=ignored
        )

    def _all_clamped(self) -> Self:
        assert self.domain is not None
        numbers = {*self.clamped, *intervals_and_sets(self.domain, self.encoded)}
        return replace(self, clamped=tuple(numbers - self.held.keys()))

    def _is_cross_fitted(self, X: Table, table: Table, output: Table) -> bool:
        is_changed = bool(self.held or self.clamped) and self.preprocessor is not None
        is_cross_fitted = differs(output, self._through(X) if is_changed else table)
        if is_cross_fitted and self.held:
            raise ValueError(
                "The requirements leave a column no effect, which needs a preprocessor whose "
                "fit_transform equals its transform. Drop that column in the preprocessor instead."
            )
        return is_cross_fitted

    def _storing(self, preprocessor: Any, X: Table, domain: Domain | None, group: Group) -> Self:
        """Learn how the columns are stored: all those of a domain, or else those of categories."""
        encoded = group.gather(encoded_columns(preprocessor, X))[0]
        if domain is None and not encoded:
            return self
        domain = domain or Domain.merge(group.gather(Domain.of_some(X, encoded)))
        axes = list(domain.without_codes().axes)
        for j, route in encoded.items():
            check_labels(axes[j], is_named=route.is_named)
            if route.wants_nan:
                axes[j] = axes[j]._replace(missing_is_none=False)
        known = tuple(j for j in encoded if not axes[j].is_unknown)
        return replace(self, stored=replace(domain, axes=tuple(axes)), encoded=known)

    def _other_rows(self, spec: Spec) -> Iterator[Table]:
        """Yield the rows of constraints and of `StayClose`. Compiling them names any fault."""
        for owner in (spec.objective, *spec.constraints.values()) if spec.model._is_tabular else ():
            with suppress(TypeError, ValueError):
                if (given := getattr(owner, "X", None)) is not None:
                    rows = raw_rows(given, self.model, spec.preprocessor is not None)
                    if _layout(rows, self.model) == self.layout and num_samples(rows):
                        yield rows

    @property
    def steps(self) -> list[Transformer]:
        """What raw rows go through, once any columns are held."""
        steps: list[Transformer] = [] if self.stored is None else [Storing(self.stored)]
        return steps if self.preprocessor is None else [*steps, self.preprocessor]

    def raw(self, X: Table) -> Table:
        return raw_rows(X, self.model, self.preprocessor is not None)

    def __call__(self, X: Table, *, warn: bool = True) -> Rows:
        """Encode raw rows. With `warn`, say which labels the model has not learned."""
        if self.stored is not None:  # What becomes of a label that is new is the encoder's choice.
            new_labels(self.stored, X, [j for j in self.encoded if j not in self.ignored])
        return self._rows(self._preprocessed(X), warn)

    def _rows(self, X: Table, warn: bool = False) -> Rows:
        if self.inputs is None:
            return self.model._rows(without_dictionaries(X))
        points = self.inputs.points(X)
        strays = (j for j, a in enumerate(self.inputs.axes) if a.labels and -1 in points[:, j])
        if (new := new_labels(self.inputs, X, strays)) and warn:
            warnings.warn(
                f"The model has learned nothing about labels that training never saw: {new}.",
                stacklevel=6,
            )
        return DenseRows(points)

    def reads_points_of(self, domain: Domain) -> bool:
        """Say whether a domain's coordinates are the model's inputs as they are."""
        own = [axis.labels for axis in self.inputs.axes] if self.inputs else None
        is_plain = self.preprocessor is None and not self.held
        return is_plain and own == [axis.labels for axis in domain.axes]

    def prover(self, domain: Domain, before: Sequence[Any] = ()) -> Prover:
        """Return the prover of claims on raw columns, or on those of a Pipeline's earlier steps."""
        if before:
            clamping = [self.clamping] * bool(self.clamped)
            steps = HELD_BEHIND_STEPS if self.held else [*before, *clamping, *self.steps]
            return Prover(domain, steps, self.inputs)
        limits = dict(self.clamping.axes)
        if self.domain is not None:
            limits |= {j: collapsed(self.domain, self.held).axes[j] for j in self.held}
        own = None if self.reads_points_of(domain) else self.steps
        return Prover(domain, own, self.inputs, limits, self.ignored)

    @property
    def clamping(self) -> Clamping:
        return Clamping({j: self.domain.axes[j] for j in self.clamped} if self.domain else {})

    def _preprocessed(self, X: Table) -> Table:
        X = X if self.domain is None else holding(X, self.held, self.domain, self.ignored)
        return self._through(self.clamping.transform(X) if self.clamped else X)

    def _through(self, X: Table) -> Table:
        return transformed(self.steps, without_dictionaries(X)) if self.steps else X

    def _input_domain(
        self,
        table: Table,
        sample_weight: np.ndarray | None,
        others: Sequence[Table],
        box: Box | None,
        seen: Domain | None,
        group: Group,
    ) -> Domain:
        if self.preprocessor is None:
            assert self.domain is not None and seen is not None
            inputs = collapsed(with_learned_labels(self.domain, seen), self.held)
        else:
            inputs = spanned(table, sample_weight, self._each(others), group)
            inputs = with_learned_labels(inputs, inputs)
            if box is not None and self.domain is not None:
                inputs = inputs.covering(image(self.domain, self._preprocessed))
        for axis in inputs.axes:
            check_labels(axis)
        return inputs

    def _each(self, tables: Sequence[Table]) -> Iterator[Table]:
        for X in tables:
            with suppress(ValueError):  # Compiling the rows' constraint names the fault.
                yield self._preprocessed(X)

    def alike(self, X: Table) -> Rows:
        """Encode a constraint's rows, which must be laid out like the training rows."""
        X = self.raw(X)
        if (layout := _layout(X, self.model)) != self.layout:
            raise ValueError(
                f"The rows of a constraint or objective are {layout}, but the training rows are "
                f"{self.layout}. They must match. In a Pipeline the estimator sees transformed "
                "rows: pass the earlier steps as preprocessor= instead."
            )
        return self(X, warn=False)

    def like(self, X: Table) -> Self:
        """Return this encoder for a sample of other raw rows."""
        return replace(self, layout=_layout(X, self.model))


def _with_reference_rows(
    objective: Any, model: Model, X: Any, y: np.ndarray, sample_weight: np.ndarray | None
) -> tuple[Any, Any, Any]:
    """Add the rows of a `StayClose`: the few new rows alone would give poor features."""
    if not isinstance(objective, StayClose) or objective.X is None:
        return X, y, sample_weight
    rows = raw_rows(objective.X, model, preprocessed=True)
    if _layout(rows, model) != _layout(X, model) or not hasattr(objective.reference, "predict"):
        return X, y, sample_weight  # Compiling the objective names the fault.
    targets = np.reshape(objective.reference.predict(rows), (-1, *y.shape[1:]))
    if sample_weight is not None:
        sample_weight = np.concatenate([sample_weight, np.ones(len(targets))])
    return concatenate([X, rows]), np.concatenate([y, targets]), sample_weight


def _columns(X: Any, model: Model) -> dict[str, object]:
    reader = BaseEstimator()
    if model._is_tabular and is_numeric_array(X, 2):
        reader.n_features_in_ = X.shape[1]  # An array has no names to look for.
    elif model._is_tabular:
        check_columns(reader, X, reset=True)
    return vars(reader)


def _layout(X: Any, model: Model) -> str:
    if not model._is_tabular:
        return "records"
    if is_frame(X):
        return f"a DataFrame with the columns {column_names(X)}"
    shape = X.shape if hasattr(X, "shape") else (len(X), *np.shape(X[0] if len(X) else 0))
    return f"an array with rows of shape {shape[1:]}"
