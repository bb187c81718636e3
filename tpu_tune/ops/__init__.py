"""Pure JAX operations. Each picks its kernel by the `Target` that it is given."""
