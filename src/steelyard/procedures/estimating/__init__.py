"""Error bars for named statistics, from the passes that find them."""
