"""Methods that count: the model of a log with few states, its exact values, and the policies that are tables."""
