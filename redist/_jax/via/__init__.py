"""`redistribute` with `via=` on JAX."""
