"""Matrices, tables and images in files. Each format's library loads when it is first needed."""
