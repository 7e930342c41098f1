"""Trees, neighbours and networks, borrowed from LightGBM and scikit-learn through one adapter."""
