"""The compiler pass: `jit` runs a program with its reshards planned, and `audit` shows them.

A lowered program goes through `propagation` (every reshard becomes an operation, but for those of
the operations that `per_op` leaves to XLA), `local_ops`, `rules` and `lowering`. `pipeline` runs
these in turn, and `program` compiles the result and keeps it if it beats XLA's.
"""
