"""Times the GPU path against the same machine's CPU path. It needs about 30 GB of memory, and as much on the GPU."""

import time
from functools import partial

import numpy as np

import steelyard as sy
from benchmarks.large_blb import COLUMNS, OPTIONS, ROWS
from benchmarks.publishing import publish, table, verdict
from simulations.support import unfitted
from steelyard.engine.driver import driving
from steelyard.engine.resources import Resources
from steelyard.kernels.devices import DEVICES
from steelyard.procedures.resampling.coefficients import draw_for, replicate

MEMORY = "24GB"


def on_each_device(call):
    """The times, after a run that warms both up, and the largest relative difference in the answers."""
    answers, seconds = {}, {}
    for name in ("cuda", "cpu", "cuda", "cpu"):
        start = time.perf_counter()
        answers[name], seconds[name] = call(name), time.perf_counter() - start
    return seconds["cpu"], seconds["cuda"], np.abs(answers["cuda"] / answers["cpu"] - 1).max()


def dense_fit(rows, columns):
    frame = sy.simulate("logistic", rows=rows, columns=columns).collect()
    fit = partial(sy.fit, "y ~ .", frame, family="binomial", memory_limit=MEMORY)
    return on_each_device(lambda name: fit(device=name).table()["estimate", "std_error"].to_numpy())


def five_subsets(rows, columns):
    """From subsets that have been drawn, and counting their copying."""
    data = sy.simulate("logistic", rows=rows, columns=columns, correlation=0, seed=1)
    with driving(Resources(MEMORY)) as driver:
        refits = {name: unfitted(data, "binomial", driver.workspace, DEVICES[name]()) for name in ("cpu", "cuda")}
        drawn = driver.run(draw_for(refits["cpu"], {}, rows ** (OPTIONS.gamma - 1), OPTIONS, driver.workspace))
        return on_each_device(lambda name: driver.run(replicate(refits[name], drawn, OPTIONS, 0)).errors)


def main():
    DEVICES["cuda"]()
    fit, subsets = dense_fit(5_000_000, 500), five_subsets(ROWS, COLUMNS)
    targets = [f"10x, {verdict(fit[0] >= 10 * fit[1])}", f"1 s, {verdict(subsets[1] <= 1)}"]
    rows = [
        [title, f"{cpu:.2f} s", f"{gpu:.2f} s", f"{difference:.0e}", target]
        for title, (cpu, gpu, difference), target in zip(
            ["Logistic, 5M rows of 500 columns", "Five subsets of the large BLB"], [fit, subsets], targets, strict=True
        )
    ]
    publish("docs/benchmarks.md", "gpu", table(["job", "CPU", "GPU", "difference", "target"], rows))


if __name__ == "__main__":
    main()
