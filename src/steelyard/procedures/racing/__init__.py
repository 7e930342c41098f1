"""Candidates on growing samples, and the choice among them."""
