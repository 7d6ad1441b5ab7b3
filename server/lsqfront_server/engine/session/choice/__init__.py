"""Work along a curve: finding its range, spacing its points and choosing a weight."""
