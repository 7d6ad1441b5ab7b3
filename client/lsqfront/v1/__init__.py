"""Generated from proto/lsqfront/v1 by proto/generate.sh."""
