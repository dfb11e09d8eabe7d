name: phi-workbench
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pip
  # JAX comes from PyPI, which has newer releases than conda-forge.
  - pip:
      - --editable .[examples]
