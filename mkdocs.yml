site_name: minifw
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true # most methods are assigned, which reading the source misses
            docstring_style: null
            filters: ["!^_"]
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
nav:
  - index.md
  - Using it:
      - pytorch.md
      - training.md
      - models.md
      - compile.md
      - passes.md
      - data-and-optimizers.md
      - saving.md
      - correctness.md
      - durability.md
      - distributed.md
      - devices.md
      - inspecting.md
      - extending.md
  - Ops:
      - operators.md
      - fused-ops.md
      - attention.md
      - convolution.md
      - vision.md
      - quantisation.md
      - random.md
      - sequences.md
      - complex.md
      - strides.md
  - Inside:
      - performance.md
      - kernel-speed.md
      - operator-speed.md
      - architecture.md
  - API reference:
      - api/index.md
      - api/tensor.md
      - api/nn.md
      - api/functional.md
      - api/training.md
      - api/tools.md
