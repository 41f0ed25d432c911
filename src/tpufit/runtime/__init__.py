"""Process-wide set-up, and every workaround for a JAX or Keras version."""
