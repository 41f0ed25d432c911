"""Raw examples to arrays, by a spec that travels from dataset to run to bundle."""
