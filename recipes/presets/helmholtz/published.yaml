# As many solves as the smallest set for which errors are published.
data:
  n_snapshots: 2500
