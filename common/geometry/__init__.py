"""Pure maths on cameras, grids and surfaces. Nothing here opens a file."""
