"""Requests answered by other processes or machines."""
