"""This package holds the count model of a log with few states, its exact values, and policies that are tables."""
