"""Pure JAX operations. Each picks its kernel by the platform of the target mesh."""
