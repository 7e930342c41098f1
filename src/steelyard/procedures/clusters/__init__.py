"""Error bars for rows that depend on each other within clusters."""
