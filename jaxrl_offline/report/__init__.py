"""Results as text. Nothing here computes an estimate."""
