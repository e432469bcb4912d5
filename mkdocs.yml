# `mkdocs build --strict` writes the site to build/site/, and fails on a broken link or anchor.
site_name: structdrop
site_description: Structured dropout for PyTorch, in fused kernels
site_dir: build/site
use_directory_urls: false  # so that the pages also open from disk

nav:
  - Home: index.md
  - Guides:
      - train-cnn.md
      - finetune-transformer.md
      - trl.md
      - diffusion.md
      - distributed.md
      - choosing.md
      - training.md
      - libraries.md
      - recipes.md
      - migration.md
      - troubleshooting.md
  - Reference:
      - api.md
      - definition.md
      - models.md
      - fused.md
      - attention.md
      - backends.md
      - benchmarks.md
      - study.md
      - architecture.md
  - Releases:
      - Changelog: repository/CHANGELOG.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# It adds the files outside docs/ that pages link to, under repository/.
hooks:
  - tools/site_links.py

watch:
  - structdrop

theme:
  name: readthedocs
  highlightjs: false  # it would be loaded from another host
  navigation_depth: 3

extra_css:
  - site.css

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.magiclink
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as on a repository's web page.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            # Private names, and what a layer overrides of nn.Module.
            filters: ["!^_", "!^(extra_repr|forward|named_modules|train)$"]
            heading_level: 3
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_object_full_path: true
            show_root_heading: true
            show_source: false
