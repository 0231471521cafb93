name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: ${{ matrix.storage }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        storage: [embedded, per-user, shared]
    services:
      qdrant:
        image: qdrant/qdrant:v1.21.0
        ports: ["127.0.0.1:6333:6333"]
        env:
          QDRANT__TELEMETRY_DISABLED: "true"
          # As on Qdrant Cloud: a filter on a field with no index is refused.
          QDRANT__STORAGE__COLLECTION__STRICT_MODE__ENABLED: "true"
          QDRANT__STORAGE__COLLECTION__STRICT_MODE__UNINDEXED_FILTERING_RETRIEVE: "false"
          QDRANT__STORAGE__COLLECTION__STRICT_MODE__UNINDEXED_FILTERING_UPDATE: "false"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ hashFiles('src/recall_agent/settings.py') }}
      - name: Point the tests at the server
        if: matrix.storage != 'embedded'
        run: |
          echo "RECALL_TEST_QDRANT_URL=http://127.0.0.1:6333" >> "$GITHUB_ENV"
          echo "RECALL_TEST_QDRANT_LAYOUT=${{ matrix.storage }}" >> "$GITHUB_ENV"
      - run: .ci/run
