"""Load a bundle and predict; a runtime is imported only when it is used.

Every bundle carries this package, so at import it may need only NumPy and the modules that
`exporting.standalone` lists.
"""
