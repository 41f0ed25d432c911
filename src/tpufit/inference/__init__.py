"""Load a bundle and predict; a runtime is imported only when it is used."""
