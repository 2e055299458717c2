# The unit square under a moving lid. Nothing fixes the level of the pressure, so its mean is set to zero.
problem:
  cavity: true
  cells: 20
  reynolds: 70
