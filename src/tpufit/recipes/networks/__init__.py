"""The recipes' networks. Each is a Functional model that its Keras config can rebuild."""
