"""Expressions and formulas, and how they turn rows into matrices."""
