"""The compiler pass."""
