"""Sources, the store, the data order and the loader."""
