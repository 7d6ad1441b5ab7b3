"""Quick products with the operators of a model."""
