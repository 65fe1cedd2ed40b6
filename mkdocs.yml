site_name: t2t
theme: readthedocs
exclude_docs: "*.py"
hooks: [docs/generate.py]
validation: {anchors: warn, omitted_files: warn}
markdown_extensions: [tables, fenced_code]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_bases: false
            docstring_options: {warn_missing_types: false}
nav:
  - index.md
  - tutorial.md
  - Tasks: [pretrained.md, data.md, labels.md, mixtures.md, training.md, metrics.md, studies.md, decoding.md, python.md, serving.md, gpu.md, scaling.md, speed.md, tensor2tensor.md]
  - Models: [models.md, universal.md, latents.md, speech.md, vision.md, newbob_growth.md]
  - Extending: [extending.md, ops.md, bridge.md, tour.md, development.md]
  - Reference: [configuration.md, hparams.md, api.md, formats.md, results.md, changelog.md]
