"""`sy.simulate`."""

from collections.abc import Sequence
from numbers import Real

from steelyard.contracts.errors import SteelyardError, require_choice, require_whole
from steelyard.sources.simulated import OUTCOMES, Simulation
from steelyard.verbs.scan import Data


class SimulatedData(Data):
    def __init__(self, simulation: Simulation) -> None:
        super().__init__(simulation)
        self._simulation = simulation

    @property
    def coefficients(self) -> dict[str, float]:
        """The true coefficients, under the names that a fit gives them."""
        return self._simulation.coefficients


def simulate(
    kind: str,
    *,
    rows: int = 100_000,
    columns: int = 10,
    factors: Sequence[int] = (),
    correlation: float = 0.3,
    clusters: int | None = None,
    seed: int = 0,
) -> SimulatedData:
    """Regression data of any size, made as it is read: an outcome `y`, and `x1`, `x2`, ...

    Args:
        kind: linear, logistic, poisson or gamma.
        columns: How many standard normal predictors.
        factors: The number of levels of each text column `f1`, `f2`, ...
        correlation: Between every two predictors.
        clusters: Adds a column `cluster` of this many random ids, which do not affect `y`.

    >>> import steelyard as sy
    >>> sy.simulate("logistic", rows=10**9, columns=2, factors=[50]).columns
    ['y', 'x1', 'x2', 'f1']
    """
    require_choice("kind of simulation", kind, OUTCOMES)
    if not isinstance(correlation, Real) or not 0 <= correlation < 1:
        raise SteelyardError("correlation must be at least 0 and below 1.")
    counts = factors if isinstance(factors, Sequence) else [factors]
    simulation = Simulation(
        kind,
        require_whole("rows", rows, 1, 10**15),
        require_whole("columns", columns, 0, 100_000),
        tuple(require_whole("Each number in factors", count, 1, 10**7) for count in counts),
        float(correlation),
        None if clusters is None else require_whole("clusters", clusters, 1, 10**15),
        require_whole("seed", seed, 0, 2**64),
    )
    return SimulatedData(simulation)
