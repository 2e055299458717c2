# Darcy flow after the Fourier neural operator paper: 85 x 85 points, 1000 snapshots to learn from and 200 to test.
problem:
  cells: 84
  field:
    class_path: recipes.two_phase.TwoPhase
data:
  n_snapshots: 1200
  test_fraction: 0.1666667
model:
  latent_dim: auto
