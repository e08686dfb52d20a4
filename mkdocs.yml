site_name: jaxrl-offline
site_dir: build/site
use_directory_urls: false  # So that the built site also opens from a disk.

theme:
  name: material
  font: false  # The site fetches nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
  - Guide:
      - data.md
      - training.md
      - algorithms.md
      - comparing.md
      - evaluation.md
      - improving.md
      - confounding.md
      - deploying.md
      - extending.md
  - results.md
  - contributing.md
  - Reference:
      - reference/api.md
      - reference/commands.md
      - reference/settings.md
      - reference/thresholds.md
      - reference/rules.md
