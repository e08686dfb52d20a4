"""Putting a trained policy to use: actions for new rows, and export to a file."""
