"""Cases steered by the code: on both sides of each decision that either side makes."""
