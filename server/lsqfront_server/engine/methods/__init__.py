"""Methods, one to a file. The planner imports each only when a problem needs it."""
