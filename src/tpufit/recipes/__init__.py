"""Ready jobs, written against the public API so that they can be copied and changed."""
