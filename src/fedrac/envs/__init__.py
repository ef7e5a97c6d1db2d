"""Tasks: the paper's cars, robots and driving, and tabular problems."""
