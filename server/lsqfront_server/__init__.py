"""The lsqfront server: numerics in `engine`, gRPC and processes in `service`."""
