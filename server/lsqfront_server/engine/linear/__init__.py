"""A linear problem's solutions, with checked costs, multipliers and statistics."""
