"""Small helpers that the scripts share. docs/development.md has a map of the packages."""
