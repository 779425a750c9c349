# Zensical's settings. Build with `python scripts/build_site.py`, which first gathers the pages in `docs_dir`.
site_name: fusedops
site_description: Fine-tune PyTorch and Paddle models in Flax
docs_dir: build/pages
use_directory_urls: false  # so that the built site also opens from a folder

nav:
  - Home: index.md
  - Getting started: getting-started.md
  - Guides:
      - PyTorch models: models.md
      - Hugging Face models: huggingface.md
      - timm, diffusers and sentence-transformers: libraries.md
      - Paddle models: paddle.md
      - Object detectors: detectors.md
      - Scientific models: scientific.md
      - Porting by hand: checkpoints.md
      - Training: training.md
      - Recipes: recipes.md
      - Changing a model: editing.md
      - Flax source: flax-source.md
      - Low-rank adapters: lora.md
      - Padding and the loss: padding.md
      - Large models: large-models.md
      - Generating text: generation.md
      - Verifying: verify.md
      - Saving: saving.md
      - int8: int8.md
      - Deployment: deployment.md
  - Operators:
      - Attention, batch norm and RNNs: operators.md
      - MMDNN: mmdnn.md
      - Native CPU kernels: native.md
  - Notebooks:
      - notebooks/1-resnet.md
      - notebooks/2-paddle.md
      - notebooks/3-operators.md
      - notebooks/4-mmdnn.md
      - notebooks/5-int8.md
      - notebooks/6-huggingface.md
      - notebooks/7-lora.md
      - notebooks/8-flax-source.md
      - notebooks/9-potential.md
  - Reference:
      - Troubleshooting: troubleshooting.md
      - "API: converters": api.md
      - "API: fusedops": api-fusedops.md
      - Supported operators: supported.md
      - Supported architectures: coverage.md
      - Performance: performance.md
      - Differences: differences.md
      - Untrusted files and limits: limits.md
      - Changelog: changelog.md
  - Development:
      - Contributing: contributing.md
      - Architecture: architecture.md

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.integrate]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [site.css]

markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_", "^__call__$", "!^set_view$"]
            inherited_members: true
            line_length: 100
            members_order: __all__
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_docstring_modules: false
            show_root_toc_entry: false
            show_source: false
