# This builds the packages of a tag, tries them on both architectures, and drafts a release with them.
# actionlint accepts it, but it has not been run on GitHub.
name: Release
on:
  push:
    tags: ['v*']
permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - run: make dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  try:
    needs: build
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
      - id: wheel
        run: find dist -name "*_$(uname -m).whl" -printf 'path=%p\n' >>"$GITHUB_OUTPUT"
      - uses: ./
        with:
          package: ${{ steps.wheel.outputs.path }}
      - run: softefa pair --require-traffic --timeout 120 -- fi_pingpong -p efa -e rdm -c

  draft:
    needs: try
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
      - env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --generate-notes dist/*
