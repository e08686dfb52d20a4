"""Agents that learn in a simulator, and so make the logs that offline learners need."""
