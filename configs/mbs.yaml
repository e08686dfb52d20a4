# Q iteration that avoids rarely seen pairs, for categorical observations. Pass --data.
learner:
  name: mbs
  rare_visits: 20
