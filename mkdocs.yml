site_name: lightning_dlrom
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Getting started: index.md
  - Recipes: recipes.md
  - New PDEs: new-pde.md
  - Solving with Firedrake: solving.md
  - Time: time.md
  - Derived outputs and any time: quantities.md
  - The cache and failed solves: cache.md
  - Your own data: own-data.md
  - Files: files.md
  - Mesh files: meshes.md
  - Shapes that vary: shapes.md
  - Choosing n: choosing-n.md
  - Models and training: models.md
  - Extending: extending.md
  - Sweeps and clusters: clusters.md
  - Error bounds and flags: bounds.md
  - UQ and inversion: uq.md
  - Invertible operators: invertible.md
  - The first paper: paper.md
  - The suite: suite.md
  - Benchmarks: benchmarks.md
  - File formats: formats.md
  - Architecture: architecture.md
  - API reference: api.md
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
