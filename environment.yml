name: lsqfront
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  # Compiled libraries come from conda-forge, the only source of a ready-built scikit-sparse.
  - numpy
  - scipy
  - numba
  - scikit-sparse>=0.5
  - pyamg
  # Contract tools.
  - buf
  - grpcurl
