"""Small helpers that know no model. Flags, schedules, DDP set-up, cadence and timing belong to each script."""
