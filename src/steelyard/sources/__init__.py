"""Files and frames as numbered parts."""
