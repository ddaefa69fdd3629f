"""A run's folder: its checkpoints, splits, log and evaluations, and the migration of stored runs."""
