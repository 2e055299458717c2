# Loss weights, learning rate and width. For another recipe, name its module in `command`.
method: bayes
run_cap: 40
metric: {name: val/rom/normalized, goal: minimize}
parameters:
  model.loss.autoencoder: {distribution: log_uniform_values, min: 0.03, max: 3.0}
  model.loss.latent: {distribution: log_uniform_values, min: 0.01, max: 10.0}
  model.lr: {distribution: log_uniform_values, min: 0.001, max: 0.02}
  model.architecture.init_args.width: {values: [48, 96, 160]}
# Only a JSON file carries None, False and lists unchanged.
command: ["${env}", "${interpreter}", -m, recipes.darcy, fit, --config, "${args_json_file}"]
