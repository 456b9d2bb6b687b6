name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  build:
    # The program needs a C library as new as this host's.
    runs-on: ubuntu-22.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: The tag names the crate's version
        run: |
          version=$(cargo pkgid --package dsv | sed 's/.*[#@]//')
          test "$GITHUB_REF_NAME" = "v$version" || { echo "the version is $version"; exit 1; }
      - run: cargo xtask dist
      - uses: actions/upload-artifact@v4
        with:
          name: archive
          path: target/dist/*.tar.gz
          if-no-files-found: error

  # Only this job can write to the repository, and it runs no build script.
  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: archive
      - run: |
          gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes
          gh release upload "$GITHUB_REF_NAME" ./*.tar.gz
