"""What two processes must have in common for their summaries to be merged."""

from functools import cache

import polars as pl

from steelyard.contracts.version import __version__


@cache
def versions() -> str:
    # Long text is numbered by Polars' hash, which may also differ between builds of one version.
    build = pl.Series(["text that is too long to be its own key"]).hash().item() % 16**4
    return f"steelyard {__version__} with Polars {pl.__version__} ({build:04x})"
