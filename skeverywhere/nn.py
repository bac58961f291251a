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

from skeverywhere._core.dual_step import dual_step, round_down
from skeverywhere._core.rows import to_device

__all__ = ["IndexedDataset", "PointwiseConstraint"]

_FORMAT_VERSION = 1
_Number = int | float | np.integer | np.floating


class PointwiseConstraint(torch.nn.Module):
    """Require ``loss <= tolerance`` on every row of a data set.

    The module keeps one multiplier λ per row. Called on a batch, it moves those rows'
    multipliers to ``clip(λ + η·(ℓ − c), 0, gamma)``, where ℓ is the loss and c the tolerance,
    and returns the batch mean of ``λ·(ℓ − c)``. Add that to the objective. For several
    constraints, make one instance each and add them all.

    Parameters
    ----------
    n_samples : int
        Number of rows in the whole data set, over all ranks.
    tolerance : float or array-like of shape (n_samples,)
        Largest acceptable loss, in the loss's own unit. ``inf`` leaves a row free.
    gamma : float, default=5.0
        Largest multiplier: the price of a unit of violation, in units of the objective.
        ``inf`` makes the constraints hard, and 0 turns them off.
    step_size : "auto" or float, default="auto"
        The step η. ``"auto"`` is ``1 / max(|c|, running mean of |ℓ|)``, which does not depend on
        the unit of the loss. A number is a fixed step, as in the paper.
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
        The multipliers, within ``[0, gamma]``.
    mean_loss : torch.Tensor of shape ()
        Running mean of ``|ℓ|`` over about one epoch.
    rows_seen : int
        Number of rows in all updating calls so far.

    See Also
    --------
    IndexedDataset : Makes a data loader yield the row indices.

    Notes
    -----
    ``state_dict`` holds the three attributes and a format version. It does not hold the
    parameters, so a run can resume with another ``tolerance`` or ``gamma``.

    Examples
    --------
    >>> import torch
    >>> from skeverywhere.nn import PointwiseConstraint
    >>> constraint = PointwiseConstraint(n_samples=4, tolerance=1.0)
    >>> losses, index = torch.tensor([0.25, 1.5]), torch.tensor([0, 2])
    >>> losses.mean() + constraint(losses, index)
    tensor(1.)
    >>> constraint.dual_coef
    tensor([0.0000, 0.0000, 0.5000, 0.0000])
    """

    dual_coef: Tensor
    mean_loss: Tensor
    format_version: Tensor
    tolerance: Tensor

    def __init__(
        self,
        n_samples: int,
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
        if not (isinstance(n_samples, int | np.integer) and n_samples >= 1):
            raise ValueError(f"n_samples must be an integer >= 1, got {n_samples!r}.")
        if not (isinstance(gamma, _Number) and gamma >= 0):
            raise ValueError(f"gamma must be a number >= 0, or inf, got {gamma!r}.")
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
        self.n_samples = int(n_samples)
        self.step_size = step_size
        self.warmup = int(warmup)
        self.process_group = process_group
        self.rows_seen = 0
        self._gamma = float(gamma)
        self._cap = round_down(self._gamma, dtype)

        dual_coef = torch.zeros(self.n_samples, device=device, dtype=dtype)
        self.register_buffer("dual_coef", dual_coef)
        self.register_buffer("mean_loss", dual_coef.new_zeros(()))
        self.register_buffer("format_version", torch.tensor(_FORMAT_VERSION, device=device))
        tolerance = _check_tolerance(tolerance, self.n_samples, dtype)
        self.register_buffer("tolerance", tolerance.to(dual_coef.device), persistent=False)
        self._tolerance = tolerance  # On the CPU, for when the buffer is on the meta device.

    @property
    def gamma(self) -> float:
        """The largest multiplier."""
        return self._gamma

    def reset_parameters(self) -> None:
        """Forget all updates. Call it after ``to_empty``, unless a state is loaded."""
        self.dual_coef.zero_()
        self.mean_loss.zero_()
        self.format_version.fill_(_FORMAT_VERSION)
        self.rows_seen = 0

    def forward(
        self, losses: Tensor, index: ArrayLike | Tensor, *, update: bool | None = None
    ) -> Tensor:
        """Step the batch's multipliers, and return the batch mean of ``λ·(ℓ − c)``.

        Parameters
        ----------
        losses : torch.Tensor of shape (batch_size,)
            One loss per row. A row whose loss is NaN or infinite keeps its multiplier, and
            makes the result NaN or infinite.
        index : array-like of int, of shape (batch_size,)
            Each row's position in the data set. A row that occurs more than once takes one
            step, on the mean of its losses.
        update : bool, default=None
            Whether to step. None means in training mode only. Pass False wherever a batch is
            evaluated again, as in an optimiser's closure or under activation checkpointing.

        Returns
        -------
        torch.Tensor of shape ()
            The constraint's term of the Lagrangian, at the new multipliers. Its gradient flows
            to ``losses`` only.
        """
        # A compiled graph would be tied to one value of `rows_seen`. As a decorator, `disable`
        # would make every import of this package load the compiler.
        term = torch.compiler.disable(self._term) if torch.compiler.is_compiling() else self._term
        return term(losses, index, self.training if update is None else update)

    def _term(self, losses: Tensor, index: ArrayLike | Tensor, update: bool) -> Tensor:
        index = self._check_batch(losses, index)
        if update:
            all_losses, all_index = self._gather(losses.detach().to(self.dual_coef.dtype), index)
            if len(all_index):
                self._step(_mean_by_row(all_losses, all_index), all_index)
        # A free row has λ = 0 and c = inf, and their product would be NaN.
        excess = losses - _take(self.tolerance, index).nan_to_num(posinf=0.0).expand_as(losses)
        return (self.dual_coef.index_select(0, index) * excess).sum() / max(len(index), 1)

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
        batch_size = losses.shape[0]
        vars(self)["rows_seen"] += batch_size

        losses = losses.detach()
        if losses.dtype != dual_coef.dtype:
            losses = losses.to(dual_coef.dtype)
        # A plain mean through the first epoch, and then a moving one that spans an epoch.
        span = max(min(self.rows_seen, self.n_samples), batch_size)
        deviation = losses.abs().sub_(mean_loss).nan_to_num_(0.0, 0.0, 0.0)
        mean_loss.add_(deviation.sum(), alpha=1 / span)

        multipliers = dual_coef.index_select(0, index)
        if warming_up:
            return multipliers
        tolerance = _take(buffers["tolerance"], index)
        multipliers = dual_step(
            multipliers, losses, tolerance, self._cap, mean_loss, self.step_size
        )
        dual_coef.index_put_((index,), multipliers)  # MPS lacks index_copy in torch 2.7.
        return multipliers

    def _check_batch(self, losses: Tensor, index: ArrayLike | Tensor) -> Tensor:
        """Refuse a batch that would update the wrong rows; return ``index`` on the device."""
        if not isinstance(losses, Tensor):
            raise TypeError(f"losses must be a torch.Tensor, got {type(losses).__name__}.")
        if not isinstance(index, Tensor):
            index = torch.from_numpy(np.array(index))
        if losses.ndim != 1 or losses.shape != index.shape:
            raise ValueError(
                "losses and index must both have shape (batch_size,), got "
                f"{tuple(losses.shape)} and {tuple(index.shape)}. Compute the loss with "
                'reduction="none", then squeeze or reduce it to one number per row.'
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
        if len(index) and not index.is_cuda:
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
        self.tolerance = self._tolerance.to(self.dual_coef.device)
        return self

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
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if self.tolerance.is_meta:  # With assign=True, the other buffers have just left it.
            self.tolerance = self._tolerance.to(self.dual_coef.device)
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
                f"{type(dataset).__name__}. Let a stream yield a fixed index with each row."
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


def _check_tolerance(tolerance: ArrayLike | Tensor, n_samples: int, dtype: torch.dtype) -> Tensor:
    """Return a copy of ``tolerance`` on the CPU, of shape () or (n_samples,)."""
    if isinstance(tolerance, Tensor):
        tolerance = tolerance.detach().cpu().double().numpy()
    values = np.asarray(tolerance)
    if values.dtype.kind not in "iuf":
        raise ValueError(f"tolerance must be a number, or one per row, got {tolerance!r:.80}.")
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


def _mean_by_row(losses: Tensor, index: Tensor) -> Tensor:
    """Replace each loss by the mean of those with the same index."""
    # `unique` has a data-dependent shape, which makes the host wait for the device.
    first = torch.searchsorted(index.sort().values, index.contiguous())
    totals = torch.zeros_like(losses).index_add_(0, first, losses)
    counts = torch.zeros_like(losses).index_add_(0, first, torch.ones_like(losses))
    return (totals / counts).index_select(0, first)


def _all_gather(values: Tensor, sizes: list[int], group: "dist.ProcessGroup | None") -> Tensor:
    """Concatenate the ranks' vectors, whose lengths are ``sizes``."""
    padded = torch.nn.functional.pad(values, (0, max(sizes) - len(values)))
    parts = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(parts, padded, group=group)
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
