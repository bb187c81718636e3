"""TPU hardware, and a model of a step's time and memory. It is arithmetic on sizes, and needs no JAX."""
