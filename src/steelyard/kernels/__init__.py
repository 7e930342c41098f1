"""The hot loops. Nothing outside this package is compiled."""
