"""This package words results as text or HTML. Nothing here computes an estimate."""
