"""Coverage of the intervals of the models beyond the plain GLM. Each scenario gives its intervals, and their truths."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl
from scipy import optimize, special

import steelyard as sy
from simulations.fits import clustered, normal, thin_level


@dataclass(frozen=True)
class Scenario:
    title: str
    errors: Callable[[np.random.Generator, int], np.ndarray]
    """Lines of the estimate and its limits, less the truth. A band has a line for each of its points."""
    floor: float = 0.93


def coefficient(model, make, term, truth, **options):
    def errors(rng, seed):
        table = sy.fit(model, make(rng), seed=seed, **options).table()
        return table.filter(term=term).select("estimate", "lower", "upper").to_numpy() - truth

    return errors


def updated(formula, make, cuts, term, truth):
    """Least squares on the rows before the first cut, which then takes the others a run at a time."""

    def errors(rng, seed):
        frame = make(rng)
        fit = sy.fit(formula, frame[: cuts[0]])
        for start, stop in pairwise([*cuts, frame.height]):
            fit = fit.update(frame[start:stop])
        return fit.table().filter(term=term).select("estimate", "lower", "upper").to_numpy() - truth

    return errors


def linear(rows, noise):
    def make(rng):
        x = rng.normal(size=rows)
        return pl.DataFrame({"x": x, "z": rng.normal(size=rows) + x, "y": x + noise(rng, x)})

    return make


def gaussian(rng, x):
    return rng.normal(size=len(x))


def heavy(rng, x):
    return rng.standard_t(2, len(x))


def skewed(rng, x):
    return rng.lognormal(size=len(x))


def fanning(rng, x):
    return rng.normal(size=len(x)) * (0.3 + np.abs(x))


def claims(rng):
    return pl.DataFrame(
        {"x": rng.lognormal(size=30_000) / 2, "y": rng.lognormal(0, 1.3, 30_000) * (rng.random(30_000) < 0.07)}
    )


def huber_centre(k=1.345):
    """Of a lognormal, by quadrature."""
    values, normals = np.exp(points := special.ndtri((np.arange(200_000) + 0.5) / 200_000)), np.clip(points, -k, k)

    def equations(guess):
        cut = np.clip((values - guess[0]) / guess[1], -k, k)
        return cut.mean(), (cut**2).mean() - (normals**2).mean()

    return optimize.fsolve(equations, [1, 1])[0]


def classes(rows, rare=0, clusters=None):
    def make(rng):
        x, ids = rng.normal(size=rows), np.arange(rows) % (clusters or rows)
        x = x if clusters is None else (x + rng.normal(size=clusters)[ids]) / 2**0.5
        shared = rng.normal(size=(3, clusters))[:, ids] / 2 if clusters else 0
        slopes = np.array([[0], [0.5], [0 if clusters else -0.5]]) * (clusters is None)
        y = (slopes * x + [[0], [0], [-1]] + shared + rng.gumbel(size=(3, rows))).argmax(0)
        return pl.DataFrame({"x": x, "y": y, "g": np.arange(rows) < rare, "id": ids})

    return make


def events(rows, intercept):
    def make(rng):
        x, g = rng.normal(size=rows), rng.choice(list("abcd"), rows, p=[0.05, 0.15, 0.3, 0.5])
        y = rng.random(rows) < special.expit(intercept + x + (g == "d") / 2)
        return pl.DataFrame({"x": x, "z": rng.normal(size=rows) / 3 + x, "g": g, "y": y})

    return make


def band(model, rows, curve, noise=gaussian, binary=False, clusters=None, shape=np.asarray, **options):
    """At the curve's points, which lie where the rows do."""

    def errors(rng, seed):
        x, ids = shape(rng.normal(size=rows)), np.arange(rows) % (clusters or rows)
        y = curve(x) + (rng.logistic(size=rows) if binary else noise(rng, x))
        y += rng.normal(size=clusters)[ids] * x / 3 if clusters else 0
        fit = sy.fit(model, {"x": x, "z": rng.normal(size=rows), "y": y > 0 if binary else y, "id": ids}, **options)
        found = fit.effects()
        truth = curve(found["x"].to_numpy()) - (0 if isinstance(model, sy.Loess) else curve(x).mean())
        return found.select("estimate", "lower", "upper").to_numpy() - truth[:, None]

    return errors


def wave(x):
    return np.sin(2 * x)


def nearly_straight(x):
    return x + x**2 / 25


MEDIAN, NINTH = sy.Quantile("y ~ x + z"), sy.Quantile("y ~ x + z", quantile=0.9)
HUBER, SOFTMAX = sy.Huber("y ~ x + z"), sy.GLM("y ~ x + g", family="multinomial")
UNEQUAL = clustered(np.geomspace(10, 600, 10).astype(int))
ONLINE = sy.Online("y ~ x + z + g", family="binomial")
SCENARIOS = [
    Scenario("Huber, Student's errors on 2 degrees, 300 rows", coefficient(HUBER, linear(300, heavy), "x", 1)),
    Scenario("Huber, noise that grows with x", coefficient(HUBER, linear(1000, fanning), "x", 1)),
    Scenario(
        "Huber, the intercept under lognormal errors",
        coefficient(HUBER, linear(1000, skewed), "Intercept", huber_centre()),
    ),
    Scenario("Huber, a level with 5 rows", coefficient(sy.Huber("y ~ x + g"), thin_level(5, normal), "g[T.rare]", 0)),
    Scenario("Huber, 10 unequal clusters", coefficient(sy.Huber("y ~ x"), UNEQUAL, "x", 0, cluster="id")),
    Scenario(
        "0.97 quantile, 93% zeros, 5% of them kept",
        coefficient(sy.Quantile("y ~ x", quantile=0.97), claims, "x", 0, negatives=0.05),
        floor=0.9,
    ),
    Scenario("Median, 100 rows", coefficient(MEDIAN, linear(100, gaussian), "x", 1)),
    Scenario("Median, noise that grows with x", coefficient(MEDIAN, linear(2000, fanning), "x", 1)),
    Scenario("0.9 quantile, lognormal errors", coefficient(NINTH, linear(2000, skewed), "x", 1)),
    Scenario(
        "0.99 quantile, 5,000 rows", coefficient(sy.Quantile("y ~ x", quantile=0.99), linear(5000, gaussian), "x", 1)
    ),
    Scenario(
        "Median, a level with 21 rows", coefficient(sy.Quantile("y ~ x + g"), thin_level(21, normal), "g[T.rare]", 0)
    ),
    Scenario("Median, 10 unequal clusters", coefficient(sy.Quantile("y ~ x"), UNEQUAL, "x", 0, cluster="id")),
    Scenario("Multinomial, 1,000 rows", coefficient(SOFTMAX, classes(1000, 500), "1: x", 0.5)),
    Scenario("Multinomial, a level with 20 rows", coefficient(SOFTMAX, classes(2000, 20), "2: g", 0)),
    Scenario("Multinomial, 15 clusters", coefficient(SOFTMAX, classes(1500, 700, 15), "1: x", 0, cluster="id")),
    Scenario(
        "2% of negatives, 0.5% events",
        coefficient(sy.GLM("y ~ x + z + g", family="binomial"), events(40_000, -6), "x", 1, negatives=0.02),
    ),
    Scenario(
        "The same, the intercept",
        coefficient(
            sy.GLM("y ~ x + z + I(g == 'd')", family="binomial"), events(40_000, -6), "Intercept", -6, negatives=0.02
        ),
    ),
    Scenario(
        "Least squares updated five times, noise that grows with x",
        updated("y ~ x + z", linear(600, fanning), range(100, 600, 100), "x", 1),
    ),
    Scenario(
        "The same, from the 30 rows with least x",
        updated("y ~ x + z", lambda rng: linear(300, fanning)(rng).sort("x"), [30], "x", 1),
    ),
    Scenario(
        "An update that brings a level with 5 rows",
        updated("y ~ x + g", lambda rng: thin_level(5, normal)(rng).sort(pl.col("g") == "rare"), [100], "g[T.rare]", 0),
    ),
    Scenario("Online, least squares, 1,000 rows", coefficient(sy.Online("y ~ x + z"), linear(1000, fanning), "x", 1)),
    Scenario("Online, logistic, 20,000 rows, a correlated column", coefficient(ONLINE, events(20_000, -2), "x", 1)),
    Scenario("The same, a level against a small reference", coefficient(ONLINE, events(20_000, -2), "g[T.d]", 0.5)),
    Scenario(
        "Online, 200 clusters",
        coefficient(
            sy.Online("y ~ x"),
            lambda rng: clustered([20] * 200)(rng).sample(fraction=1, shuffle=True, seed=0),
            "x",
            0,
            cluster="id",
        ),
    ),
    Scenario("Band of s(x), a wave", band("y ~ s(x) + z", 1000, wave)),
    Scenario("Band of s(x), nearly straight", band("y ~ s(x) + z", 1000, nearly_straight)),
    Scenario("Band of s(x), noise that grows with x", band("y ~ s(x)", 1000, wave, fanning)),
    Scenario("Band of s(x), logistic", band("y ~ s(x)", 2000, wave, binary=True, family="binomial")),
    Scenario("Band of s(x), 40 clusters", band("y ~ s(x)", 2000, wave, clusters=40, cluster="id")),
    Scenario(
        "Band of s(x), x nearly always zero",
        band("y ~ s(x)", 10_000, wave, shape=lambda x: 3 * np.maximum(x - 1.65, 0)),
    ),
    Scenario("Band of s(x), a long tail", band("y ~ s(x)", 3000, np.log1p, shape=lambda x: np.exp(1.5 * x))),
    Scenario(
        "Band of a local regression, seven values of x",
        band(sy.Loess("y ~ x"), 20_000, np.sin, shape=lambda x: np.clip(np.round(2 * x), -3, 3)),
    ),
    Scenario("Band of rff(x)", band("y ~ rff(x, features=100)", 1000, wave)),
    Scenario("Band of a local regression, a wave", band(sy.Loess("y ~ x"), 2000, wave)),
    Scenario("Band of a local regression, 200 rows", band(sy.Loess("y ~ x"), 200, nearly_straight, fanning)),
]
