# The real Buildroot, built and booted on each architecture. See docs/rootfs.md.
name: Buildroot

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions: {}

concurrency:
  group: buildroot-${{ github.ref }}
  cancel-in-progress: true

jobs:
  pin:
    name: pinned checksum
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - name: Compare it with the release's signed statement
        shell: bash
        env:
          SIGNER: 18C7DF2819C1733D822D599EA500D6EE9CB0E540
          SIGNER_KEY: https://gitlab.com/-/snippets/4836881/raw/main/arnout@rnout.be.asc
        run: |
          pin() { sed -n "s/^$1 = \"\(.*\)\"/\1/p" rootfs/buildroot/release.toml; }
          curl -fsSL "$SIGNER_KEY" | gpg --import
          gpg --export "$SIGNER" > signer.gpg
          curl -fsSL -o statement.sign "$(pin url)/buildroot-$(pin version).tar.xz.sign"
          gpgv --keyring ./signer.gpg --output statement statement.sign
          grep -F "$(pin sha256)" statement

  boot:
    name: ${{ matrix.arch }}
    runs-on: ubuntu-24.04
    # The default tree is Debian's package. bubblewrap needs the privilege to make namespaces.
    container:
      image: debian:12 # zizmor: ignore[unpinned-images] the job tests today's Debian 12
      options: --privileged
    timeout-minutes: 120
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        arch: [x86_64, arm64, riscv64, s390x, sparc64]
    steps:
      - name: Install what Buildroot needs of its host
        run: |
          apt-get update
          apt-get install --yes --no-install-recommends bc build-essential bzip2 ca-certificates \
            cpio file git libarchive-tools perl rsync unzip wget
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - name: Install micromamba, with which set-up installs GCC 16
        uses: mamba-org/setup-micromamba@f457c30a868e4760d3a6fcea5f25dc655b8edf39 # v3
        with:
          micromamba-version: 2.8.1-0
          init-shell: none
          generate-run-shell: false
      - name: Build and boot
        env:
          TARGET: ${{ matrix.arch }}
          KXLAB_CACHE: /tmp/kxlab
        run: ci/just test-all-arches --rootfs buildroot --arch "$TARGET" --skip compile,series --out /tmp/result
      - name: Upload the result and the logs
        if: always()
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: buildroot-${{ matrix.arch }}
          path: |
            /tmp/result
            /tmp/kxlab/v1/*.log
