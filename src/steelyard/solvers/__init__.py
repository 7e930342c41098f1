"""Numerical searches and factorisations. They never see rows."""
