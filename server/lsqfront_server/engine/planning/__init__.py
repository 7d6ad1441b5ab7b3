"""Which methods to try, in what order, and reductions to smaller problems."""
