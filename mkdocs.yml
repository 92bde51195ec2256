site_name: jaxnn
theme:
  font: false
  features: [navigation.tabs, navigation.indexes, navigation.footer, content.code.copy]
nav:
  - Start: index.md
  - Tutorials:
      - tutorials/research.md
      - tutorials/gradients.md
      - tutorials/spreadsheet.md
      - frameworks.md
  - Research: [backprop.md, networks.md, training.md, privacy.md, analysis.md, plots.md, devices.md]
  - Gradient tests: [checker.md]
  - Tables: [estimators.md, evaluation.md, columns.md, cli.md, files.md, formats.md]
  - Notebooks:
      - notebooks/index.md
      - notebooks/1-backprop-by-hand.ipynb
      - notebooks/2-finding-a-bug.ipynb
      - notebooks/3-iris-and-wine.ipynb
      - notebooks/4-gas-sensors.ipynb
      - notebooks/5-from-a-data-frame-to-a-saved-model.ipynb
      - notebooks/6-a-learning-rate-sweep.ipynb
      - notebooks/7-why-deep-networks-fail.ipynb
      - notebooks/8-grokking.ipynb
      - notebooks/9-double-descent.ipynb
      - notebooks/10-a-differential-equation.ipynb
      - notebooks/11-finding-wrong-labels.ipynb
      - notebooks/12-the-edge-of-stability.ipynb
      - notebooks/13-a-variational-autoencoder.ipynb
      - notebooks/14-laplace-error-bars.ipynb
      - notebooks/15-accuracy-against-epsilon.ipynb
  - Reference:
      - reference/networks.md
      - reference/training.md
      - reference/analysis.md
      - reference/checker.md
      - reference/tables.md
      - reference/plots.md
  - The project: [benchmarks.md, architecture.md]
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - l2m4m:LaTeX2MathMLExtension  # so that equations need no script from another site
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - tables
extra_css: [extra.css]
plugins:
  - search
  - mkdocs-jupyter:  # renders the saved outputs, and runs nothing
      include: ["*.ipynb"]
      markdown_cell_processor: mkdocs
      no_prompt: true
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/docstrings.py]
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false
exclude_docs: "*.py"
