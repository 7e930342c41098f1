"""Curves whose smoothness is chosen from the data."""
