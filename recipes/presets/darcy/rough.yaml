# The kernel exp(-|x - y|).
problem:
  kernel:
    class_path: lightning_dlrom.fields.Exponential
