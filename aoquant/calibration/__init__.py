"""Ways to choose a weight's codes and scales."""
