# `make docs` copies the pages to build/pages, and builds the site from there.
site_name: airflow-provider-rayxla
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
theme:
  name: material
  # Otherwise every reader's browser would fetch fonts from Google.
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
plugins: [search]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
nav:
  - Home: README.md
  - Contents: docs/README.md
  - Guides:
      - "1. Your first retrain": docs/guides/first-retrain.md
      - "2. Connect your cluster": docs/guides/connect.md
      - "3. Prepare the data": docs/guides/prepare.md
      - "4. Add joins and lags": docs/guides/joins-and-lags.md
      - "5. Check the data": docs/guides/check.md
      - "6. Train": docs/guides/train.md
      - "7. Evaluate and promote": docs/guides/promote.md
      - "8. Predict": docs/guides/predict.md
      - "9. Be on call": docs/guides/on-call.md
  - Reference:
      - Operators: docs/reference/operators.md
      - Glossary: docs/reference/glossary.md
      - Connections: docs/reference/connections.md
      - Permissions: docs/reference/permissions.md
      - Devices: docs/reference/devices.md
      - A cluster for the run: docs/reference/kubernetes.md
      - Sources: docs/reference/sources.md
      - Tables: docs/reference/tables.md
      - Preprocessing: docs/reference/preprocessing.md
      - Joins and groups: docs/reference/features.md
      - Data checks: docs/reference/data-checks.md
      - The feed: docs/reference/feed.md
      - Code and arguments: docs/reference/arguments.md
      - Scripts: docs/reference/scripts.md
      - Lightning's features: docs/reference/lightning.md
      - Models from other libraries: docs/reference/libraries.md
      - Checkpoints: docs/reference/checkpoints.md
      - Large models: docs/reference/large-models.md
      - Without Airflow: docs/reference/without-airflow.md
      - Evaluation and promotion: docs/reference/promotion.md
      - Intervals, slices and guards: docs/reference/evidence.md
      - Prediction: docs/reference/prediction.md
      - MLflow: docs/reference/mlflow.md
      - Failures: docs/reference/failures.md
      - The UI: docs/reference/ui.md
      - Comparisons and lineage: docs/reference/lineage.md
      - Pruning: docs/reference/pruning.md
      - Coming from astro-provider-ray: docs/reference/from-astro.md
  - The project:
      - docs/limits.md
      - docs/figures.md
      - CHANGELOG.md
      - CONTRIBUTING.md
      - docs/internals/formats.md
      - docs/internals/checkpoint-format.md
