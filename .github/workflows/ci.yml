name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: { python-version: "3.11", cache: pip, cache-dependency-path: pyproject.toml }
      - run: make lint
      - run: make test

  list:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    outputs:
      jobs: ${{ steps.list.outputs.jobs }}
      names: ${{ steps.list.outputs.names }}
    steps:
      - uses: actions/checkout@v5
      - id: list
        env:
          # A fork's pull request is not sent to the self-hosted runners.
          CARDS: ${{ (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository) && vars.GPU_TARGETS || '' }}
        run: python3 ci/github.py "$CARDS" >> "$GITHUB_OUTPUT"

  target:
    name: ${{ matrix.target }}
    needs: list
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.list.outputs.jobs) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      # A self-hosted runner brings the torch that suits its card.
      - if: runner.environment == 'github-hosted'
        uses: actions/setup-python@v6
        with: { python-version: "3.11", cache: pip, cache-dependency-path: pyproject.toml }
      - run: make matrix
        env:
          TARGET: ${{ matrix.target }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: report-${{ matrix.target }}
          path: build/matrix/*.json
          overwrite: true

  table:
    needs: [list, target]
    if: ${{ !cancelled() && needs.list.result == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions: { actions: read, contents: read }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: { python-version: "3.11", cache: pip, cache-dependency-path: pyproject.toml }
      - uses: actions/download-artifact@v5
        with:
          pattern: report-*
          path: build/reports
      - id: baseline
        name: Fetch the reports of main's last green run
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          run=$(gh run list --workflow ci.yml --branch main --event push --status success --limit 1 \
            --json databaseId --jq '.[].databaseId')
          if [ -n "$run" ] && gh run download "$run" --pattern 'report-*' --dir build/baseline; then
            echo "option=--baseline build/baseline" >> "$GITHUB_OUTPUT"
          else
            printf 'No earlier run has reports, so nothing is compared with a baseline.\n\n' >> "$GITHUB_STEP_SUMMARY"
          fi
      - run: make --silent matrix | tee -a "$GITHUB_STEP_SUMMARY"
        env:
          TARGET: ${{ needs.list.outputs.names }}
          ARGS: --merge build/reports --html build/matrix.html ${{ steps.baseline.outputs.option }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: matrix
          path: build/matrix.html
          overwrite: true
