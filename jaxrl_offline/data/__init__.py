"""The replay buffer, its spaces and scaling, and the readers that fill it."""
