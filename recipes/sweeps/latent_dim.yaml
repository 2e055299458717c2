# Error against the eigenvalue tails: chart test/rom/mean, tails/input and tails/output over latent_dim.
# For another recipe, name its module in `command`.
method: grid
metric: {name: val/rom/normalized, goal: minimize}
parameters:
  model.latent_dim: {values: [1, 2, 4, 8, 16, 32]}
# Only a JSON file carries None, False and lists unchanged.
command: ["${env}", "${interpreter}", -m, recipes.darcy, fit, --config, "${args_json_file}"]
