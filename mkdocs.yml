site_name: jaxem
site_description: Latent-variable models fitted by expectation-maximisation in JAX

# The site opens from its files and fetches nothing.
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [manual.css]

nav:
  - index.md
  - Learn:
      - theory.md
      - examples.md
      - plots.md
  - Use:
      - fitting.md
      - frames.md
      - selection.md
      - uncertainty.md
      - saving.md
      - scale.md
      - online.md
  - Models:
      - models.md
      - families.md
      - composition.md
      - density.md
      - reduction.md
      - hmm.md
      - hierarchy.md
      - extending.md
  - From other libraries:
      - sklearn.md
      - mclust.md
  - Reference:
      - api.md
      - benchmarks.md
      - architecture.md

hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [jaxem]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      anchor_linenums: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # An entry under Args may cover several arguments, as in "atol, rtol".
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
