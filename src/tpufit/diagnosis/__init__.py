"""From measurements, logs and notebooks to findings, without JAX or Keras."""
