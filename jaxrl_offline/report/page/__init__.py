"""This package writes the HTML report."""
