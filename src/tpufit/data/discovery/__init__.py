"""Work out what a path holds: its kind, examples, labels, groups and splits."""
