"""Data sets, their caches, and the built-in data: what stands between the files' readers and a script's batches."""
