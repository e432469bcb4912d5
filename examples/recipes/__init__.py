"""What the recipes and the study are made of."""
