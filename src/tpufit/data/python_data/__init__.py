"""Data that comes from the user's own code: generators, PyDataset, tf.data, torch, indexables.

An *item* is one thing that such a source gives, which is either an example or a batch of them.
A *pass* is all its items once. A *chunk* is an item as flat arrays with a leading row axis.
"""
