"""A small seeded part of the coverage simulations. `python -m simulations.coverage` runs them in full."""

import pytest
from scipy import stats

from simulations import estimates, fits, stopping
from simulations.coverage import Coverage, measure_estimate, measure_fit
from tests.support import long

REPETITIONS = 150


def every_third(scenarios):
    return [*scenarios[::3], *long(*scenarios[1::3], *scenarios[2::3])]


def assert_covers(found, floor):
    given = round(REPETITIONS * (1 - found.withheld))
    assert given > REPETITIONS / 5
    assert found.covered >= stats.binom.ppf(0.01, given, floor) / given


@pytest.mark.parametrize("scenario", every_third(fits.SCENARIOS), ids=lambda scenario: scenario.title)
def test_a_fit_covers(scenario):
    assert_covers(measure_fit(scenario, "auto", REPETITIONS), scenario.floor)


@pytest.mark.parametrize(
    "scenario", every_third([one for one in estimates.SCENARIOS if one.quick]), ids=lambda one: one.title
)
def test_a_statistic_covers(scenario):
    assert_covers(measure_estimate(scenario, REPETITIONS), scenario.floor)


@pytest.mark.long
@pytest.mark.parametrize("scenario", [stopping.SCENARIOS[at] for at in (3, 6)], ids=lambda one: one.title)
def test_stopping_early_covers(scenario):
    rows, shares = zip(*map(scenario.stopped, range(40)), strict=True)
    assert Coverage.of(rows, scenario.truth).covered >= stats.binom.ppf(0.01, 40, 0.95) / 40
    assert max(shares) < 0.6
