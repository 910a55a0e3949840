"""What an audit finds, as data, text and files. Nothing here needs JAX."""
