"""A small seeded part of the coverage simulations. `python -m simulations.coverage` runs them in full."""

import pytest
from scipy import stats

from simulations import estimates, fits
from simulations.coverage import measure_estimate, measure_fit

REPETITIONS = 150


def assert_covers(found, floor):
    given = round(REPETITIONS * (1 - found.withheld))
    assert given > REPETITIONS / 5
    assert found.covered >= stats.binom.ppf(0.01, given, floor) / given


@pytest.mark.parametrize("scenario", fits.SCENARIOS, ids=lambda scenario: scenario.title)
def test_a_fit_covers(scenario):
    assert_covers(measure_fit(scenario, "auto", REPETITIONS), scenario.floor)


@pytest.mark.parametrize("scenario", [one for one in estimates.SCENARIOS if one.quick], ids=lambda one: one.title)
def test_a_statistic_covers(scenario):
    assert_covers(measure_estimate(scenario, REPETITIONS), scenario.floor)
