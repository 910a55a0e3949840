"""`redist.verify`: proofs of plans.

`meaning` says what a layout is. `plans`, `moves` and `windows` state the claims, about a `Slot`.
`terms` and `tables` let the index maps run on symbols, and `prover` puts the claims to Z3.
"""

from redist._verify.plans import verify

__all__ = ["verify"]
