"""The bootstrap and its kin, for anything that can be computed from weighted rows."""
