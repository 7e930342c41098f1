"""Models that choose among their columns, with the cross-validation that tunes them."""
