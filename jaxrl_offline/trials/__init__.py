"""This package is the compiled core. It maps a learner over trials, and spreads those over devices and hosts."""
