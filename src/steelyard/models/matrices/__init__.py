"""Matrices that are mostly missing: completion, robust factorisation and recommendation."""
