"""What is stored of a run: its folder, record, metrics and checkpoints, and how to open them again."""
