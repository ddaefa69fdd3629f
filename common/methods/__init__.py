"""Fixed parts of one script's method, which nobody would edit for an experiment. Only scripts import them."""
