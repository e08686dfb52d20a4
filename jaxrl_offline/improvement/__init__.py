"""From a log to a verdict: train candidate policies, choose one, and test it on untouched episodes."""
