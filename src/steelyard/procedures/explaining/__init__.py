"""What any predictor relies on, found from its predictions alone."""
