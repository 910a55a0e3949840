"""The JAX back end: plans as `lax` collectives, or as copies that the host drives."""
