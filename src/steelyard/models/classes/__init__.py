"""Models of an outcome that is one of several classes."""
