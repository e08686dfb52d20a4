"""The edge to Gymnasium. Nothing imports it until a simulator is asked for."""
