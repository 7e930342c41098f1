"""Fits that go on with new rows."""
