"""Statistics that can be gathered in pieces and merged."""
