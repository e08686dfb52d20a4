"""The nuisance models: the behaviour policy, Q and the occupancy ratio. Estimators share one fit of each."""
