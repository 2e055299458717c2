model_class: InvertibleOperator
data:
  n_snapshots: 2000
