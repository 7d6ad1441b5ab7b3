# What pip cannot supply, and the libraries that must be built to match it.
# Everything else is listed in pyproject.toml.
name: lsqfront
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  # conda-forge is the only source of a ready-built scikit-sparse.
  - numpy
  - scipy
  - numba
  - scikit-sparse>=0.5
  - pyamg
  # Tools for the gRPC contract.
  - buf
  - grpcurl
