"""Compile a job for its devices, read the result and choose a plan that fits."""

from tpufit.runtime.setup import select_jax_backend

# The modules here import Keras, which fixes its backend for good.
select_jax_backend()
