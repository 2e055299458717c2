data:
  n_snapshots: 200
