"""The compiler pass: `jit` and `enabled` give it to programs, and `audit` shows what they move.

`hook` catches a module on its way to XLA, `pipeline` rewrites it, and `program` compiles the result
and keeps it if it beats XLA's. docs/pass.md lists the other modules.
"""
