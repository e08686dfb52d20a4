"""The training loop, and its entry points for fixed logs and for agents that act while they learn."""
