"""Network definitions and their forward and backward passes."""
