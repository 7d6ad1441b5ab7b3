"""The parts of the methods for images and volumes: cosine transforms and multigrid."""
