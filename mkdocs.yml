# Read by Zensical, in `make docs`.
site_name: deel_style_lip
site_description: Keras 3 networks with a proven Lipschitz constant
use_directory_urls: false  # so that the pages open from a folder
docs_dir: build/docs  # written by docs/site/gather.py
theme:
  font: false  # the site fetches nothing
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/site/docstrings.py]
            allow_inspection: false
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_", "!^(get_config|from_config|build|call|compute_output_shape)$"]
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_bases: false
            show_root_toc_entry: false
            show_source: false
nav:
  - index.md
  - Tutorials:
      - tutorials/index.md
      - tutorials/first_certificate.md
      - tutorials/two_moons.md
      - tutorials/mnist_served.md
      - tutorials/table.md
      - tutorials/segmentation.md
      - tutorials/forecasting.md
      - tutorials/wasserstein.md
      - tutorials/auditing.md
      - tutorials/regression.md
      - tutorials/wgan.md
      - tutorials/several_devices.md
  - Build and train:
      - installing.md
      - recipes.md
      - tables.md
      - layers.md
      - convolutions.md
      - recurrent.md
      - losses.md
      - training.md
      - scaling.md
      - porting.md
  - Prove:
      - certificates.md
      - tasks.md
      - probabilities.md
      - verify.md
      - bounds.md
      - attacks.md
      - report.md
      - dro.md
      - transport.md
  - Ship:
      - saving.md
      - deployment.md
      - command.md
  - Figures and internals:
      - results.md
      - performance.md
      - native-op.md
      - gpu.md
      - CONTRIBUTING.md
      - CHANGELOG.md
  - API reference:
      - api/index.md
      - api/layers.md
      - api/losses.md
      - api/training.md
      - api/recipes.md
      - api/robustness.md
      - api/numerics.md
