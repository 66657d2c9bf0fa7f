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
  - Speed up cells:
      - loops.md
      - notebook.md
      - pandas.md
      - functions.md
      - waiting.md
  - Run long work:
      - background.md
      - keeping.md
      - faults.md
  - Train models:
      - sweeps.md
      - ranks.md
      - loaders.md
  - See what happens:
      - monitor.md
      - debugging.md
  - Call it from code:
      - maps.md
      - pools.md
      - moving.md
  - Set up workers:
      - workers.md
      - sending.md
      - clusters.md
  - Look up:
      - troubleshooting.md
      - differences.md
      - reference.md
      - changelog.md
      - benchmarks.md
      - store.md
      - architecture.md
