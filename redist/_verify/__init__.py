"""`redist.verify`: proofs of plans.

`meaning` says what a layout is. `plans` and `steps` state the claims, about a `Slot`.
`terms` and `lookups` let the index maps run on symbols, and `prover` puts the claims to Z3.
`transfers` checks the tables that those maps give.
"""

from redist._verify.plans import verify

__all__ = ["verify"]
