"""The compiler pass: `jit` runs a program with its reshards planned, and `audit` shows them.

A lowered program goes through `propagation`, `explicit` (every reshard becomes an operation, but
for those of the operations that `trials` leaves to XLA), `batches`, `rules` and `lowering`.
`pipeline` runs these in turn, and `program` compiles the result and keeps it if it beats XLA's.
"""
