"""This package puts a trained policy to use: it recommends actions for new rows, and exports it to a file."""
