"""Training data: validation of the arguments, and the rows that each step receives."""
