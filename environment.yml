name: subreg
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  - make
  - pip:
      - -e .[notebooks,test]
