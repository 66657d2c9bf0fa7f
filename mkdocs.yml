site_name: parallel-magics
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false # it would come from another host
hooks: [scripts/site_pages.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: index.md
  - systems.md
  - tutorials.md
  - Tasks:
      - loops.md
      - notebook.md
      - pandas.md
      - functions.md
      - maps.md
      - waiting.md
      - background.md
      - sweeps.md
      - ranks.md
      - keeping.md
      - faults.md
      - debugging.md
      - monitor.md
      - loaders.md
      - workers.md
      - sending.md
      - clusters.md
      - moving.md
      - pools.md
  - Look up:
      - troubleshooting.md
      - differences.md
      - reference.md
      - changelog.md
      - benchmarks.md
      - store.md
      - architecture.md
