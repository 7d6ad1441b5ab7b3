"""The compiled parts of the method for series."""
