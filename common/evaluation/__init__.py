"""Scores, pictures and exports."""
