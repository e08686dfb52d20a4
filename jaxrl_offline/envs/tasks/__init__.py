"""Tasks whose values are known, on which learners and estimators can be checked."""
