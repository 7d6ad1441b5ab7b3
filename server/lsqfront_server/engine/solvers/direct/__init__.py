"""What the dense, KKT and QR methods share: scaled rows, rounds and their refinement."""
