"""This package puts runs side by side. `report` words and draws what it computes."""
