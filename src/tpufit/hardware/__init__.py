"""What hardware exists and what this machine has, without asking JAX."""
