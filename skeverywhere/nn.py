"""Pointwise constraints for a torch training loop of one's own."""

import math
from collections.abc import Callable, Mapping, Sized
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from skeverywhere._core.batch_losses import mean_over_tokens, without_spikes, worst_by_row
from skeverywhere._core.dual_step import dual_step, round_down
from skeverywhere._core.rows import to_device

__all__ = ["IndexedDataset", "PointwiseConstraint"]

_FORMAT_VERSION = 1
_FIRST_PUSH = 50.0  # The penalty at a row's first visit is that of so many automatic steps.
_HARD_PUSH = 5.0  # Its cap, where gamma sets none and later visits can do the rest.
_STREAM_SPAN = 1024  # Rows, which stand for an epoch in the running mean.
_Number = int | float | np.integer | np.floating


class PointwiseConstraint(torch.nn.Module):
    """Require ``loss <= tolerance`` on every row of a data set or a stream.

    The module keeps one multiplier λ per row. Called on a batch, it moves those rows'
    multipliers to ``clip(λ + η·(ℓ − c), 0, gamma)``, where ℓ is the loss and c the tolerance,
    and returns the batch mean of ``λ·(ℓ − c)``. Add that to the objective. For several
    constraints, make one instance each and add them all.

    A multiplier takes several visits to grow. So at a row's first visit, and in a stream, the
    weight in place of λ is that of the augmented Lagrangian's penalty, ``clip(ρ·(ℓ − c), 0,
    gamma)``.

    Parameters
    ----------
    n_samples : int or None
        Number of rows in the whole data set, over all ranks. None is for a stream or a single
        epoch: it needs no index, and keeps no multipliers.
    tolerance : float or array-like of shape (n_samples,)
        Largest acceptable loss, in the loss's own unit. ``inf`` leaves a row free.
    gamma : float, default=5.0
        Largest multiplier: the price of a unit of violation, in units of the objective.
        ``inf`` makes the constraints hard, and 0 turns them off.
    step_size : "auto" or float, default="auto"
        The step η. ``"auto"`` is ``1 / max(|c|, running mean of |ℓ|)``, which does not depend on
        the unit of the loss, and ρ is 50 times that. A number is both η and ρ, as in the paper.
    warmup : int, default=0
        Number of rows to see, over all ranks, before the multipliers start to move.
        ``3 * n_samples`` is three epochs.
    process_group : torch.distributed.ProcessGroup, default=None
        The ranks that share the data set. None means all of them, once ``torch.distributed`` is
        initialised. Each must make the same number of updating calls; batch sizes may differ.
    device : torch.device or str, default=None
        Where to keep the multipliers. It must be the device of the losses.
    dtype : {torch.float32, torch.float64}, default=torch.float32
        Precision of the multipliers. ``half()``, ``to(dtype)`` and autocast do not change it.

    Attributes
    ----------
    dual_coef : torch.Tensor of shape (n_samples,)
        The multipliers, within ``[0, gamma]``. It is empty for a stream.
    n_visits : torch.Tensor of shape (n_samples,)
        The number of steps that each row has taken.
    mean_loss : torch.Tensor of shape ()
        Running mean of ``|ℓ|`` over about one epoch, or 1,024 rows of a stream. With
        ``step_size="auto"``, a loss counts as at most 5 times ``1 / η``, here and in a step.
    rows_seen : int
        Number of rows in all updating calls so far.

    See Also
    --------
    IndexedDataset : Makes a data loader yield the row indices.

    Notes
    -----
    ``gamma`` and ``tolerance`` can be assigned during training, on every rank alike.
    ``state_dict`` holds the attributes and a format version. It does not hold the parameters.

    Examples
    --------
    >>> import torch
    >>> from skeverywhere.nn import PointwiseConstraint
    >>> constraint = PointwiseConstraint(n_samples=4, tolerance=1.0)
    >>> losses, index = torch.tensor([0.25, 1.5]), torch.tensor([0, 2])
    >>> losses.mean() + constraint(losses, index)
    tensor(2.1250)
    >>> constraint.dual_coef
    tensor([0.0000, 0.0000, 0.5000, 0.0000])
    >>> stream = PointwiseConstraint(n_samples=None, tolerance=1.0)
    >>> stream(losses), stream.stats()["violation_rate"]
    (tensor(1.2500), 0.5)
    """

    dual_coef: Tensor
    n_visits: Tensor
    mean_loss: Tensor
    format_version: Tensor
    tolerance: Tensor
    _latest: tuple[Tensor, Tensor] | None = None  # Each ℓ − c and weight of the last update.

    def __init__(
        self,
        n_samples: int | None,
        tolerance: ArrayLike | Tensor,
        gamma: float = 5.0,
        *,
        step_size: float | Literal["auto"] = "auto",
        warmup: int = 0,
        process_group: "dist.ProcessGroup | None" = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        if not (n_samples is None or (isinstance(n_samples, int | np.integer) and n_samples >= 1)):
            raise ValueError(f"n_samples must be an integer >= 1, or None, got {n_samples!r}.")
        if step_size != "auto" and not (
            isinstance(step_size, _Number) and 0 < step_size < math.inf
        ):
            raise ValueError(f'step_size must be "auto" or a finite number > 0, got {step_size!r}.')
        if not (isinstance(warmup, int | np.integer) and warmup >= 0):
            raise ValueError(f"warmup must be a number of rows, an integer >= 0, got {warmup!r}.")
        if dtype not in (torch.float32, torch.float64):
            raise ValueError(
                f"dtype must be torch.float32 or torch.float64, got {dtype!r}. "
                "The losses may still have lower precision."
            )
        self.n_samples = None if n_samples is None else int(n_samples)
        self.step_size = step_size
        self.warmup = int(warmup)
        self.process_group = process_group
        self.rows_seen = 0

        dual_coef = torch.zeros(self.n_samples or 0, device=device, dtype=dtype)
        self.register_buffer("dual_coef", dual_coef)
        self.register_buffer("n_visits", torch.zeros_like(dual_coef, dtype=torch.int32))
        self.register_buffer("mean_loss", dual_coef.new_zeros(()))
        self.register_buffer("format_version", torch.tensor(_FORMAT_VERSION, device=device))
        self.register_buffer("tolerance", None, persistent=False)
        self.gamma = gamma
        self._set_tolerance(tolerance)

    @property
    def gamma(self) -> float:
        """The largest multiplier. Lowering it clips those above it."""
        return self._gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        if not (isinstance(gamma, _Number) and gamma >= 0):
            raise ValueError(f"gamma must be a number >= 0, or inf, got {gamma!r}.")
        self._gamma = float(gamma)
        self._cap = round_down(self._gamma, self.dual_coef.dtype)
        self.dual_coef.clamp_(max=self._cap)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "tolerance":  # A buffer cannot have a property's setter.
            self._set_tolerance(value)
        else:
            super().__setattr__(name, value)

    def _set_tolerance(self, tolerance: ArrayLike | Tensor) -> None:
        # The copy on the CPU is for when the buffer is on the meta device.
        self._tolerance = _check_tolerance(tolerance, self.n_samples, self.dual_coef.dtype)
        self._restore_tolerance()
        self.dual_coef.masked_fill_(self.tolerance.isinf(), 0.0)

    def _restore_tolerance(self) -> None:
        self._buffers["tolerance"] = self._tolerance.to(self.dual_coef.device)

    def reset_parameters(self) -> None:
        """Forget all updates. Call it after ``to_empty``, unless a state is loaded."""
        self.dual_coef.zero_()
        self.n_visits.zero_()
        self.mean_loss.zero_()
        self.format_version.fill_(_FORMAT_VERSION)
        self.rows_seen, self._latest = 0, None

    def forward(
        self,
        losses: Tensor,
        index: ArrayLike | Tensor | None = None,
        *,
        mask: ArrayLike | Tensor | None = None,
        update: bool | None = None,
    ) -> Tensor:
        """Step the batch's multipliers, and return the batch mean of ``λ·(ℓ − c)``.

        Parameters
        ----------
        losses : torch.Tensor of shape (batch_size,) or (batch_size, n_tokens)
            One loss per row, or with ``mask`` one per token. A row whose loss is NaN or infinite
            keeps its multiplier, and makes the result NaN or infinite.
        index : array-like of int, of shape (batch_size,), default=None
            Each row's position in the data set. A row that occurs more than once has the worst
            of its losses, and takes one step. A stream needs it only to mark such rows.
        mask : array-like of shape (batch_size, n_tokens), default=None
            True or 1 for the tokens that count. A row's loss is their mean, and a row with none
            is left alone.
        update : bool, default=None
            Whether to step. None means in training mode, and not under ``torch.no_grad``. Pass
            False wherever a batch is evaluated again, as in an optimiser's closure or under
            activation checkpointing.

        Returns
        -------
        torch.Tensor of shape ()
            The constraint's term of the Lagrangian, at the new multipliers. Its gradient flows
            to ``losses`` only.
        """
        if update is None:
            update = self.training and torch.is_grad_enabled()
        # A compiled graph would be tied to one value of `rows_seen`. As a decorator, `disable`
        # would make every import of this package load the compiler.
        term = torch.compiler.disable(self._term) if torch.compiler.is_compiling() else self._term
        return term(losses, index, mask, update)

    def stats(self) -> dict[str, float]:
        """Describe this rank's last updating batch, for a logger. It waits for the device.

        Returns
        -------
        dict of {str: float}
            ``violation_rate`` is the share of its rows over their tolerance, and
            ``max_violation`` the largest excess. ``mean_multiplier`` is the mean of the rows'
            weights, and ``saturated_rate`` the share of them at ``gamma``. These four are 0
            before any update. ``mean_loss`` and ``rows_seen`` are the attributes.
        """
        excess, weights = self._latest or torch.zeros(2, 1)
        values = {
            "violation_rate": 1 - (excess <= 0).float().mean(),
            "max_violation": excess.max().clamp(min=0),
            "mean_multiplier": weights.mean(),
            "saturated_rate": ((weights >= self._cap) & (weights > 0)).float().mean(),
            "mean_loss": self.mean_loss,
            "rows_seen": self.rows_seen,
        }
        return {name: float(value) for name, value in values.items()}

    def _term(self, losses: Tensor, index: Any, mask: Any, update: bool) -> Tensor:
        if not isinstance(losses, Tensor):
            raise TypeError(f"losses must be a torch.Tensor, got {type(losses).__name__}.")
        counts = None
        if mask is not None:
            losses, counts = mean_over_tokens(losses, mask)
        index = self._check_batch(losses, index)
        dtype = torch.promote_types(losses.dtype, self.dual_coef.dtype)
        losses = worst_by_row(losses.to(dtype), index)
        values, is_warm = losses.detach().to(self.dual_coef.dtype), self.rows_seen >= self.warmup
        if update:
            self._update(*self._gather(values, index), is_warm)

        tolerance = _take(self.tolerance, index)
        weights = self._weights(values, index, tolerance, is_warm)
        # A free row has λ = 0 and c = inf, and their product would be NaN.
        excess = losses - tolerance.nan_to_num(posinf=0.0).expand_as(losses)
        if counts is not None:
            excess = excess.where(counts > 0, 0.0)
        if update and len(index):
            self._latest = values - tolerance, weights
        return (weights * excess).sum() / max(len(index), 1)

    def _weights(self, losses: Tensor, index: Tensor, tolerance: Tensor, is_warm: bool) -> Tensor:
        """Return each row's multiplier, or the penalty's weight where that has had no time."""
        is_auto, is_stream = self.step_size == "auto", self.n_samples is None
        if is_auto:
            losses = without_spikes(losses, self.mean_loss, tolerance)
        step = dual_step(
            torch.zeros_like(losses), losses, tolerance, self._cap, self.mean_loss, self.step_size
        )
        cap = _HARD_PUSH if math.isinf(self._gamma) and not is_stream else self._cap
        push = step.mul_(_FIRST_PUSH if is_auto else 1.0).clamp_(max=cap)
        if is_stream:
            return push * is_warm
        multipliers = self.dual_coef.index_select(0, index)
        return multipliers.maximum(push * (self.n_visits.index_select(0, index) == 1))

    def _update(self, losses: Tensor, index: Tensor, is_warm: bool) -> None:
        if not len(index):
            return
        if self.n_samples is not None:
            losses = worst_by_row(losses, index)  # A row may be on several ranks.
        if self.step_size == "auto":
            losses = without_spikes(losses, self.mean_loss, _take(self.tolerance, index))
        if self.n_samples is None:
            self._observe(losses)
            return
        self._step(losses, index)
        visits = self.n_visits.index_select(0, index) + (losses.isfinite() & is_warm)
        self.n_visits.index_put_((index,), visits)

    def _observe(self, losses: Tensor) -> None:
        """Count a batch's rows, and add their losses to the running mean."""
        mean_loss: Any = self._buffers["mean_loss"]
        batch_size = losses.shape[0]
        vars(self)["rows_seen"] += batch_size
        # A plain mean through the first epoch, and then a moving one that spans an epoch.
        span = max(min(self.rows_seen, self.n_samples or _STREAM_SPAN), batch_size)
        deviation = losses.abs().sub_(mean_loss).nan_to_num_(0.0, 0.0, 0.0)
        mean_loss.add_(deviation.sum(), alpha=1 / span)

    def _step(self, losses: Tensor, index: Tensor) -> Tensor:
        """Step the multipliers of the rows in ``index``, and return a detached copy of them.

        This is a solver's inner loop, so it checks nothing, ignores other ranks and never waits
        for the device. ``losses`` and ``index`` (int64, in range, not empty) have shape
        (batch_size,) and the module's device. Repeats of an index must have equal losses.
        """
        # Module's own attribute lookup and assignment cost as much as several tensor operations.
        buffers: dict[str, Any] = self._buffers
        dual_coef, mean_loss = buffers["dual_coef"], buffers["mean_loss"]
        warming_up = self.rows_seen < self.warmup
        losses = losses.detach()
        if losses.dtype != dual_coef.dtype:
            losses = losses.to(dual_coef.dtype)
        self._observe(losses)

        multipliers = dual_coef.index_select(0, index)
        if warming_up:
            return multipliers
        tolerance = _take(buffers["tolerance"], index)
        multipliers = dual_step(
            multipliers, losses, tolerance, self._cap, mean_loss, self.step_size
        )
        dual_coef.index_put_((index,), multipliers)  # MPS lacks index_copy in torch 2.7.
        return multipliers

    def _check_batch(self, losses: Tensor, index: ArrayLike | Tensor | None) -> Tensor:
        """Refuse a batch that would update the wrong rows; return ``index`` on the device."""
        if index is None and self.n_samples is not None:
            raise ValueError(
                "index is needed to find each row's multiplier, and IndexedDataset supplies it. "
                "For a stream or a single epoch, set n_samples=None."
            )
        if index is None:
            index = torch.arange(len(losses) if losses.ndim else 0, device=losses.device)
        if not isinstance(index, Tensor):
            index = torch.from_numpy(np.array(index))
        if losses.ndim != 1 or losses.shape != index.shape:
            raise ValueError(
                "losses and index must both have shape (batch_size,), got "
                f"{tuple(losses.shape)} and {tuple(index.shape)}. Compute the loss with "
                'reduction="none", then squeeze or reduce it to one number per row, or pass '
                "mask= with a loss for each token."
            )
        if losses.device != self.dual_coef.device:
            raise ValueError(
                f"losses are on {losses.device} but the multipliers are on "
                f"{self.dual_coef.device}. Call constraint.to({str(losses.device)!r})."
            )
        if self.dual_coef.itemsize < 4:
            raise ValueError(
                f"The multipliers were cast to {self.dual_coef.dtype}, which loses their steps. "
                "Give FSDP ignored_states=[constraint], or leave its buffer_dtype unset."
            )
        if len(index) and (index.is_floating_point() or index.dtype == torch.bool):
            raise TypeError(f"index must hold integer row positions, got {index.dtype}.")
        index = index.long()
        # CUDA's index_select asserts the range itself, without making the host wait.
        if self.n_samples and len(index) and not index.is_cuda:
            lowest, highest = map(int, index.aminmax())
            if lowest < 0 or highest >= self.n_samples:
                raise IndexError(
                    f"index must lie in [0, {self.n_samples}), got values from {lowest} to "
                    f"{highest}. n_samples must be the length of the whole data set."
                )
        return to_device(index, losses.device)

    def _gather(self, losses: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        """Join the batches of all ranks, so that each applies the same update.

        Local updates would be lost: rows change rank between epochs, and
        ``DistributedDataParallel`` overwrites buffers with those of rank 0.
        """
        group = self.process_group
        if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size(group) == 1:
            return losses, index
        header = index.new_tensor([len(index), self.rows_seen])
        headers = _all_gather(header, [2] * dist.get_world_size(group), group).tolist()
        sizes, rows_seen = headers[::2], headers[1::2]
        if len(set(rows_seen)) > 1:
            raise RuntimeError(
                f"The ranks' constraints have seen different numbers of rows: {rows_seen}. "
                "Load a checkpoint on every rank, and call the constraints in the same order."
            )
        return _all_gather(losses, sizes, group), _all_gather(index, sizes, group)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a change of device, but not of dtype: half precision would lose small steps."""

        def move(buffer: Tensor) -> Tensor:
            converted = fn(buffer)
            return converted if converted.dtype == buffer.dtype else buffer.to(converted.device)

        # `to_empty` keeps no values, and a loaded state will not bring the tolerance back.
        if not self.tolerance.is_meta:
            self._tolerance = self.tolerance.cpu()
        super()._apply(move, recurse)
        self._restore_tolerance()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "n_visits" not in self._buffers:
            self.register_buffer("n_visits", _past_visits(self.dual_coef, self.rows_seen))

    def get_extra_state(self) -> Tensor:
        """Return ``rows_seen`` for ``state_dict``. As a buffer, each read would stall a GPU."""
        return torch.tensor(self.rows_seen, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Restore ``rows_seen`` in ``load_state_dict``."""
        self.rows_seen = int(state)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        version = int(state_dict.get(prefix + "format_version", _FORMAT_VERSION))
        if version > _FORMAT_VERSION:
            raise ValueError(
                f"This PointwiseConstraint was saved in format {version}, and this version of "
                f"skeverywhere reads formats up to {_FORMAT_VERSION}. Upgrade skeverywhere."
            )
        if {prefix + "dual_coef", prefix + "_extra_state"} <= state_dict.keys():
            stored = state_dict[prefix + "dual_coef"], int(state_dict[prefix + "_extra_state"])
            state_dict.setdefault(prefix + "n_visits", _past_visits(*stored))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if self.tolerance.is_meta:  # With assign=True, the other buffers have just left it.
            self._restore_tolerance()
        # The state may come from a run with a larger gamma, or with fewer free rows.
        self.dual_coef.clamp_(max=self._cap).masked_fill_(self.tolerance.isinf(), 0.0)

    def extra_repr(self) -> str:
        """Describe the parameters in ``repr``."""
        return f"n_samples={self.n_samples}, gamma={self.gamma:g}, step_size={self.step_size!r}"


class IndexedDataset(Dataset):
    """Wrap a data set so that row ``i`` is ``(dataset[i], i)``.

    Parameters
    ----------
    dataset : torch.utils.data.Dataset or sequence
        Rows with a length and access by position. Wrap it after any split, so that the
        positions run from 0 to ``len(dataset) - 1``.
    key : str, default=None
        For rows that are dicts: row ``i`` is then ``{**dataset[i], key: i}``.

    Examples
    --------
    >>> from torch.utils.data import DataLoader
    >>> from skeverywhere.nn import IndexedDataset
    >>> for words, index in DataLoader(IndexedDataset(["a", "b", "c"]), batch_size=2):
    ...     print(list(words), index)
    ['a', 'b'] tensor([0, 1])
    ['c'] tensor([2])
    >>> IndexedDataset([{"text": "a"}, {"text": "b"}], key="index")[1]
    {'text': 'b', 'index': 1}
    """

    key: str | None = None  # For pickles from before it was a parameter.

    def __init__(self, dataset: Any, *, key: str | None = None) -> None:
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
            raise TypeError(
                "IndexedDataset needs rows with a length and access by position, got "
                f"{type(dataset).__name__}. For a stream, give PointwiseConstraint n_samples=None."
            )
        self.dataset: Any = dataset
        self.key = key

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        row = self.dataset[index]
        if self.key is None:
            return row, index
        if not isinstance(row, Mapping):
            raise TypeError(f"key is for rows that are dicts, got {type(row).__name__}. Omit it.")
        if self.key in row:
            raise ValueError(f"The rows already have an entry {self.key!r}. Pass another key.")
        return {**row, self.key: index}


def _check_tolerance(
    tolerance: ArrayLike | Tensor, n_samples: int | None, dtype: torch.dtype
) -> Tensor:
    """Return a copy of ``tolerance`` on the CPU, of shape () or (n_samples,)."""
    if isinstance(tolerance, Tensor):
        tolerance = tolerance.detach().cpu().double().numpy()
    values = np.asarray(tolerance)
    if values.dtype.kind not in "iuf":
        raise ValueError(f"tolerance must be a number, or one per row, got {tolerance!r:.80}.")
    if values.shape and n_samples is None:
        raise ValueError(
            "tolerance must be one number for a stream. Subtract each row's own part from its loss."
        )
    if values.shape not in ((), (n_samples,)):
        raise ValueError(
            f"tolerance must be a number or have shape ({n_samples},), got shape {values.shape}."
        )
    exact = torch.from_numpy(values.astype(np.float64))
    if not (exact > -math.inf).all():
        raise ValueError("tolerance must not be NaN or -inf. Use inf to leave a row free.")
    rounded = exact.to(dtype)
    if (rounded.isinf() & exact.isfinite()).any():
        raise ValueError(f"tolerance is too large for {dtype}. Pass dtype=torch.float64.")
    return rounded


def _take(tolerance: Tensor, index: Tensor) -> Tensor:
    """Return the tolerances of the rows in ``index``, or the one that all rows share."""
    return tolerance.index_select(0, index) if tolerance.ndim else tolerance


def _past_visits(dual_coef: Tensor, rows_seen: int) -> Tensor:
    """Estimate the visits of a state from version 0.2 or earlier, which did not count them."""
    return (dual_coef > 0).int().clamp_(min=rows_seen // max(len(dual_coef), 1))


def _all_gather(values: Tensor, sizes: list[int], group: "dist.ProcessGroup | None") -> Tensor:
    """Concatenate the ranks' vectors, whose lengths are ``sizes``."""
    padded = torch.nn.functional.pad(values, (0, max(sizes) - len(values)))
    parts = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(parts, padded, group=group)
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
