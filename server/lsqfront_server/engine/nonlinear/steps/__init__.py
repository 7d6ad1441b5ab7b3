"""Ways to solve the damped linear problem of one step."""
