"""A problem as methods see it: its structure, its data and its weights."""
