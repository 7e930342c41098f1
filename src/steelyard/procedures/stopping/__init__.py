"""Stopping at a time limit or a margin: the same plan, run on ever larger samples and last on all the rows."""
