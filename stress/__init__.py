"""Load, fault and fuzz tests. Each runs on loopback, checks every answer and stops by itself."""
