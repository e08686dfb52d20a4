"""Observations that are more than a row of numbers: dictionaries of arrays, and images."""
