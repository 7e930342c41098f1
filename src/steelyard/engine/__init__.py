"""The one driver, which reads data on behalf of plans."""
