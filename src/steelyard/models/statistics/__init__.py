"""Named statistics, and functions that users bring."""
