# SPIBB, which keeps the logged shares of rarely seen pairs, for categorical observations. Pass --data.
learner:
  name: spibb
  rare_visits: 20
