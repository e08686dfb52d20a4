# Planning in the counted model, with a penalty on rarely seen pairs, for categorical observations. Pass --data.
learner:
  name: model_based
  penalty: 0.5
