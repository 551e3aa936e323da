# Builds the release for a tag vVERSION, and leaves it as a draft for a maintainer to publish.
name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    container: debian:12 # whose glibc is the oldest that the release supports
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the program's version
        run: grep -Fx "#define MORAINE_VERSION \"${GITHUB_REF_NAME#v}\"" include/moraine.h
      - name: Install CUDA's compiler and disassembler
        env:
          DEBIAN_FRONTEND: noninteractive
        run: |
          apt-get update
          apt-get upgrade -y # the release bundles these libraries
          apt-get install -y --no-install-recommends ca-certificates curl g++
          curl -fsSL -o /tmp/cuda-keyring.deb \
            https://developer.download.nvidia.com/compute/cuda/repos/debian12/x86_64/cuda-keyring_1.1-1_all.deb
          dpkg -i /tmp/cuda-keyring.deb
          apt-get update
          apt-get install -y --no-install-recommends \
            cuda-nvcc-13-0 cuda-cudart-dev-13-0 cuda-cuobjdump-13-0 cuda-nvdisasm-13-0
      - run: tools/release.sh build-packages
      - name: Check that no library lacks a security update
        run: test -z "$(find build-release/linux/prefix build-windows/prefix -name outdated)"
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: build-packages
          if-no-files-found: error

  draft:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: packages
      - name: Make the draft
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum --check SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --title "Moraine ${GITHUB_REF_NAME#v}" \
            --notes "CHANGELOG.md says what is new, and README.md how to start." ./*
