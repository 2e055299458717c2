site_name: lightning_dlrom
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Start here:
      - Getting started: index.md
      - From my PDE to a surrogate: my-pde.md
      - From my files to a surrogate: my-files.md
      - From a surrogate to a decision: decision.md
      - How it works: how-it-works.md
      - Gallery: gallery.md
  - Your problem:
      - New PDEs: new-pde.md
      - Solving with Firedrake: solving.md
      - Time: time.md
      - Derived outputs and any time: quantities.md
      - Shapes that vary: shapes.md
      - Few solves: few-solves.md
      - Cheaper solves: cheaper-solves.md
      - How many solves do I need?: how-many-solves.md
      - The cache and failed solves: cache.md
      - Recipes: recipes.md
  - Your data:
      - Your own data: own-data.md
      - Files: files.md
      - Mesh files: meshes.md
  - Using a surrogate:
      - Predictions and derivatives: surrogate.md
      - Error bounds and flags: bounds.md
      - When the error is too large: too-large.md
      - UQ and inversion: uq.md
  - Reference:
      - Choosing n: choosing-n.md
      - Models and training: models.md
      - Invertible operators: invertible.md
      - Extending: extending.md
      - Sweeps and clusters: clusters.md
      - File formats: formats.md
      - Architecture: architecture.md
      - API reference: api.md
  - Figures:
      - The suite: suite.md
      - Benchmarks: benchmarks.md
      - The first paper: paper.md
validation:
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            docstring_options:
              warn_unknown_params: false
