"""What the two examples and the study are made of."""
