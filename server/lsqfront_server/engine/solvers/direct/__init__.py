"""What the dense, KKT and QR methods share: scaled rows, stages and their refinement."""
