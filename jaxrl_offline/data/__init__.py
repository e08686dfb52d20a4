"""A log as arrays: the replay buffer, its spaces and scaling, and what can be said of its episodes.

`io` holds the readers and writers.
"""
