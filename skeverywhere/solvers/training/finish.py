"""Full-batch rounds that turn nearly met hard constraints into met ones."""

from skeverywhere.solvers.base import Report
from skeverywhere.solvers.training.lagrangian import AugmentedLagrangian
from skeverywhere.solvers.training.terms import LiveProblem


def finish(live: LiveProblem, chunk_size: int, max_passes: int, report: Report) -> bool:
    """Work on the hard constraints until they hold, and return whether they do.

    Short rounds that aim well inside the bounds usually get there first. Later rounds are longer
    and aim less far inside, in case the bounds leave little room.
    """
    trainable = live.trainable
    lagrangian = AugmentedLagrangian(live, chunk_size)
    length, margin = 15.0, trainable.margin
    while (left := max_passes - lagrangian.n_passes) > 0:
        is_stationary = lagrangian.run_round(min(int(length), left), margin, rtol=1e-10)
        stop = report(live.summary(), 1.0, live.snapshot)
        if live.holds():
            return True
        if stop or (is_stationary and lagrangian.is_at_limit):
            break
        lagrangian.increase_rho()
        length, margin = 1.2 * length, max(0.8 * margin, trainable.margin / 100)
    return False
