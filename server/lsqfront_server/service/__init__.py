"""gRPC, uploads, limits and workers. Nothing here knows any numerics."""
