"""Regressions that outliers cannot sway."""
