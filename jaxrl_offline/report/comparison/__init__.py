"""This package shows a comparison of runs: as text, as a LaTeX table, as figures, and in files."""
