# Copy this to .github/workflows/. It expects kernproof as a submodule in third_party/kernproof.
name: kernproof
on: [pull_request]

env:
  CASES: attention --tier full
  BACKEND: python:adapter.py

jobs:
  kernels:
    runs-on: ubuntu-latest # For a GPU kernel, name a runner that has a GPU.
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: pip install ./third_party/kernproof numpy torch
      - name: Judge the kernels
        run: >
          kernproof run $CASES --backend "$BACKEND" --known-failures known.toml
          --junit report.xml --markdown report.md --html report.html --jsonl report.jsonl
      - name: Show the summary
        if: ${{ !cancelled() }}
        run: cat report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: kernproof
          path: report.*
