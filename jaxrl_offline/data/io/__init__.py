"""Readers and writers of datasets: a module for each format, and `tables` for logs with a row for each decision."""
