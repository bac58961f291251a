"""The constants of the exact solver."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NewtonSettings:
    """Every threshold and factor that steers the solver. Tests pass in their own."""

    # Which algorithm suits the size of the problem.
    most_whitened_columns: int = 2500  # Beyond it, columns are only scaled.
    sparse_whitening_work: float = 2e10  # The same, in rows times columns squared.
    fewest_wide_columns: int = 200  # Wider data is solved in the span of its rows,
    most_spanning_rows: int = 1000  # if it has no more rows than this.
    largest_copy: int = 2**22  # Entries of a design that is held whole: 32 MiB.
    largest_brief_copy: int = 2**17  # The same, for a quadratic program with a tame basis.
    largest_hessian: int = 2500  # Its side, in parameters. Beyond it, conjugate gradients.
    cheap_hessian: float = 4e6  # Multiplications below which it is rebuilt at every step.
    most_lp_parameters: int = 1000  # Beyond it, Newton's method looks for conflicts.

    # The basis.
    lightest_weight: float = 1e-6  # Of the mean weight. Lighter rows are whitened as if so heavy.
    largest_offset: float = 100.0  # In spreads. Targets further from zero are centred.
    largest_gram_condition: float = 1e9  # Beyond it, QR replaces Cholesky.
    tame_condition: float = 1e4  # Below it, the change of basis costs no digits that matter.
    band_decades: float = 3.0  # The range of sizes among wide columns that are spanned together.
    rank_noise: float = 8.0  # In rounding errors. A weaker direction is dropped.
    rank_gap: float = 1e4  # Dropping is faithful if the rest are this far above that noise.

    # The Newton equation.
    staleness: float = 0.15  # The relative change at which a row's curvature is entered again.
    most_stale_rows: float = 0.7  # The share of such rows at which the Hessian is rebuilt.
    most_stale_steps: int = 10  # On one subproblem. After them it is rebuilt at every step.
    dampings: tuple[float, ...] = (0.0, 3e-14, 1e-12, 1e-10, 1e-8, 1e-6, 1e-3, 1.0)  # In turn.
    step_accuracy: tuple[float, int] = (3e-2, 200)  # Conjugate gradients' residual and steps,
    proof_accuracy: tuple[float, int] = (1e-9, 2000)  # and the same for a lower bound.
    check_every: int = 5  # Their iterations between two reads of the residual from the device.
    most_woodbury_rows: int = 2500  # Active rows that their preconditioner inverts.

    # The line search. Slopes are fractions of the first.
    accepted_slope: float = 0.25
    accepted_overshoot: float = 1e-2  # The slope that a full step may leave, past the minimum.
    longest_first_step: float = 30.0  # In multiples of the size of θ.
    max_trials: int = 40

    # The penalty schedule. At a relative rho of 1, μ spans its range as the loss moves by its size.
    first_relative_rho: float = 0.5
    warm_relative_rho: float = 30.0  # From a like problem's solution, few rows need to be active.
    greatest_relative_rho: float = 1e8
    first_multiplier: float = 10.0  # A guess at the size of multipliers, where gamma allows it.
    diverged_multiplier: float = 1e20  # Of that guess. Rho then counts as at its limit.
    rho_growth: tuple[tuple[int, float], ...] = ((1, 16.0), (4, 6.0))  # After so few steps,
    least_rho_growth: float = 2.0  # and after more.
    inner_step_limit: int = 12  # Steps on one subproblem after which rho is lowered,
    rho_reduction: float = 10.0  # by this factor.
    inexactness: float = 0.1  # The descent that a subproblem may leave, against an update's gain.

    # The margin inside a bound.
    margin_share: float = 0.25  # Of the wanted gap, that it may cost.
    largest_margin: float = 1e-7  # Of the threshold, or in a quadratic program of a typical one.
    noise_factor: float = 4.0  # Rounding errors in a prediction stay below this many typical ones.

    # Termination.
    max_iter: int = 1000
    max_updates: int = 100
    max_updates_at_limit: int = 12  # Once rho can grow no more.
    retry_steps: int = 50  # For a second solve, after one that rounding held back.
    settling_steps: int = 40  # Failed attempts at a bound, through which updates are put off.
    patience: int = 25  # Steps for which rows on a soft bound may keep a certified fit waiting.
    finest_gap: float = 1e-14  # Rounding in the sum over the rows allows no less.
    largest_residual: float = 1e-10  # Of a lower bound, relative to the slopes that cancel in it.
    absorbed_residual: float = 1e-6  # Up to it, the penalty may cancel the rest, at a cost.
    largest_raw_residual: float = 2e-13  # The same, where no basis has ruled out weak directions.
    farthest_target: float = 1e4  # In spreads. Beyond it, a robust loss is solved twice.
    worst_warm_start: float = 1e3  # A model with this many times a constant's loss is dropped.

    # Conflicts.
    slow_shrinking: float = 0.7  # An excess that keeps this share over two updates is suspect,
    suspect_steps: int = 30  # as is a fit that ends unproved after this many steps.
    max_conflict_rounds: int = 60
    conflict_tol: float = 1e-7
    conflict_max_iter: int = 400
    conflict_work: float = 1e11  # Multiplications that a fit spends on tightening a proof.
    max_lp_rounds: int = 30  # Each holds more of the worst rows:
    lp_rows_per_parameter: int = 4  # so many.
    few_lp_rounds: int = 5  # If so many rounds could hold every inequality, the first one does.
    max_interior_steps: int = 60
    interior_gap: float = 1e-13
    interior_ridge: float = 1e-2
    slack_charge: float = 1e-4  # On a row that does not look tight, when the prices are made exact.
    largest_limit: float = 1e7  # A looser inequality is tightened to this many worst excesses.

    # Quadratic programs.
    most_qp_size: int = 600  # In parameters. Beyond it, Newton's steps are cheaper,
    most_soft_qp_size: int = 160  # and beyond this under a soft bound.
    near_qp_rows: int = 100  # Besides two for each parameter.
    fewest_qp_steps: int = 50  # A smaller max_iter asks for Newton's steps alone.
    max_qp_rounds: int = 12
    qp_accuracy: float = 1e-13  # By which DAQP's inequalities may fail, in spreads of the target.
    max_expansions: int = 8  # Of a log loss,
    last_expansion_step: float = 0.02  # until the logits move by less than this.
    qp_relative_rho: float = 1e4  # The active rows are known, so one step should settle them.

    # Screening.
    fewest_screened_rows: int = 30_000
    rows_per_parameter: int = 100  # In a subsample,
    subsample_share: float = 0.025  # which has at least this share of the rows,
    subsample_gap: float = 2e-4  # and is solved to this gap, far below its sampling error.
    first_near_share: float = 0.04  # Of the rows, that count as near their bound.
    max_screening_rounds: int = 10
    max_screening_steps: int = 80
