data:
  n_snapshots: 2000
