"""This package holds the training loop, and its entry points for fixed logs and for online agents."""
