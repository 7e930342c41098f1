"""What is done to a model: error bars and tests."""
