"""The parts of the Krylov methods: iterations, preconditioners and their error bounds."""
