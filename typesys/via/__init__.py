"""Moves that change shape: `via=`, free of JAX.

A result is made of `pieces`. Each is a box of loop indices that `views` lays on the tiles of its
source and of its result. There it is an array with two layouts, which an ordinary plan moves.
"""
