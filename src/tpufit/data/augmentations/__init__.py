"""The built-in augmentations, public as `tpufit.augment`.

They draw only `rng.random`, the one distribution that is a fixed function of the generator's bits,
so that a NumPy upgrade cannot change what a resumed run sees.
"""
