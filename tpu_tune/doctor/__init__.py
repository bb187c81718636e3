"""`doctor`: what is wrong with this machine. It must work where JAX or Keras do not import."""
