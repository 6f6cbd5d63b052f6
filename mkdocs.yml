site_name: static_dist
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: true}
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Start:
      - concepts.md
      - hardware.md
      - checkpoints.md
      - catalogs.md
      - semantic-ids.md
      - training.md
      - requests.md
      - command-line.md
  - Search:
      - search.md
      - evaluation.md
      - sampling.md
      - scoring.md
      - rules.md
      - updates.md
      - lists.md
      - constraints.md
  - Models:
      - models.md
      - transformers.md
  - Text:
      - text.md
      - grammars.md
      - reasoning.md
  - Scale:
      - meshes.md
      - pods.md
      - serving.md
      - operations.md
  - Reference:
      - api.md
      - format.md
      - benchmarks.md
      - next-item.md
