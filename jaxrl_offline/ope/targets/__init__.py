"""The target policy, which is the one being evaluated, as arrays over the log."""
