site_name: tdrl
docs_dir: ../docs
site_dir: ../build/site
strict: true
theme: readthedocs
hooks: [readme_as_index.py]
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}
markdown_extensions: [tables, fenced_code]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            docstring_options: {warnings: false}
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_source: false
nav:
  - index.md
  - install.md
  - Tutorials: [tutorial.md, control-tutorial.md]
  - Train and compare: [training.md, envs.md, networks.md, masks.md, control.md, experiments.md, results.md, distributed.md, safety.md]
  - Reuse data: [reuse.md, buffer.md, logs.md]
  - Write your own: [composing.md, extending.md, learner.md]
  - Algorithms:
      - algorithms/README.md
      - algorithms/parts.md
      - algorithms/sac.md
      - algorithms/td3.md
      - algorithms/ddpg.md
      - algorithms/tqc.md
      - algorithms/d4pg.md
      - algorithms/redq.md
      - algorithms/mbpo.md
      - algorithms/dqn.md
      - algorithms/bc.md
      - algorithms/td3bc.md
      - algorithms/iql.md
      - algorithms/ppo.md
      - algorithms/a2c.md
      - algorithms/trpo.md
      - algorithms/lagrangian.md
  - performance.md
  - Reference: [api.md, architecture.md, contributing.md, buffer-format.md]
