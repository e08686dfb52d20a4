"""This package holds tasks whose values are known, on which learners and estimators can be checked."""
