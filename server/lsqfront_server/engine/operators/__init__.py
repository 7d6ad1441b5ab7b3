"""What each operator is, and every product with one."""
