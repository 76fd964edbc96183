"""Studies: several shrinkers over a grid of settings, on the same noise."""
