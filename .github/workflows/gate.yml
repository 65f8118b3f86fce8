# The gate, for a kernel repository to call. See docs/gate.md.
name: kxlab gate

on:
  workflow_call:
    inputs:
      runs-on:
        description: The label of a Debian or Ubuntu runner.
        type: string
        default: ubuntu-24.04
      target-branch:
        description: What a plain branch is compared with. Empty means the default branch.
        type: string
        default: ""

permissions: {}

jobs:
  plan:
    name: plan
    runs-on: ${{ inputs.runs-on }}
    permissions:
      contents: read
    outputs:
      shards: ${{ steps.plan.outputs.shards }}
    steps:
      - name: Get kxlab, at this workflow's own commit
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          repository: ${{ job.workflow_repository }}
          ref: ${{ job.workflow_sha }}
          path: kxlab
          persist-credentials: false
      - name: Get the kernel
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          path: linux
          fetch-depth: 2
          submodules: recursive
          persist-credentials: false
      - name: List the compilers that the profile auto needs
        id: candidates
        env:
          GITHUB_TOKEN: ${{ github.token }}
          BRANCH: ${{ inputs.target-branch }}
        run: kxlab/ci/just kxlab gate plan --tree linux --target-branch "$BRANCH"
      - name: Install micromamba, with which set-up installs GCC 16
        if: steps.candidates.outputs.auto-toolchains != ''
        uses: mamba-org/setup-micromamba@f457c30a868e4760d3a6fcea5f25dc655b8edf39 # v3
        with:
          micromamba-version: 2.8.1-0
          init-shell: none
          generate-run-shell: false
      - name: Install compilers
        if: steps.candidates.outputs.auto-toolchains != ''
        env:
          TOOLCHAINS: ${{ steps.candidates.outputs.auto-toolchains }}
        run: xargs kxlab/ci/just setup <<<"$TOOLCHAINS"
      # Ubuntu denies bubblewrap its user namespace. A runner of your own is left as it is.
      - name: Allow the Kconfig sandbox
        if: steps.candidates.outputs.auto-toolchains != '' && runner.environment == 'github-hosted'
        run: sudo sysctl --ignore --write kernel.apparmor_restrict_unprivileged_userns=0
      - name: Compute the plan
        id: plan
        env:
          GITHUB_TOKEN: ${{ github.token }}
          BRANCH: ${{ inputs.target-branch }}
        run: |
          kxlab/ci/just kxlab gate plan --tree linux --target-branch "$BRANCH" \
            --out "$RUNNER_TEMP/kxlab/plan/plan.json"
      - name: Upload the plan
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: kxlab-plan
          path: ${{ runner.temp }}/kxlab/plan
          overwrite: true

  shard:
    name: ${{ matrix.arch }}
    needs: plan
    runs-on: ${{ inputs.runs-on }}
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        arch: ${{ fromJSON(needs.plan.outputs.shards) }}
    steps:
      - name: Get kxlab, at this workflow's own commit
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          repository: ${{ job.workflow_repository }}
          ref: ${{ job.workflow_sha }}
          path: kxlab
          persist-credentials: false
      - name: Get the kernel
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          path: linux
          fetch-depth: 2
          submodules: recursive
          persist-credentials: false
      - name: Get the plan
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: kxlab-plan
          path: ${{ runner.temp }}/kxlab/plan
      # actionlint refuses the `$/` spelling, and GitHub Enterprise Server lacks it.
      - uses: ./kxlab # zizmor: ignore[self-repository]
        with:
          tree: linux
          shard: ${{ matrix.arch }}
          plan: ${{ runner.temp }}/kxlab/plan/plan.json
          target-branch: ${{ inputs.target-branch }}

  verdict:
    name: verdict
    needs: shard
    # GitHub counts a skipped job as a passed check.
    if: always()
    runs-on: ${{ inputs.runs-on }}
    permissions:
      contents: read
      actions: read # which commit an acceptance is for
      pull-requests: read # who gave it
    steps:
      - name: Get kxlab, at this workflow's own commit
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          repository: ${{ job.workflow_repository }}
          ref: ${{ job.workflow_sha }}
          path: kxlab
          persist-credentials: false
      - name: Get the plan
        # Without one, the verdict is unjudged.
        continue-on-error: true
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: kxlab-plan
          path: ${{ runner.temp }}/kxlab/plan
      - name: Get the shards
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: kxlab-shard-*
          merge-multiple: true
          path: ${{ runner.temp }}/kxlab/shards
      - name: Decide the verdict
        if: always()
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: |
          kxlab/ci/just kxlab gate verdict "$RUNNER_TEMP/kxlab/shards" \
            --plan "$RUNNER_TEMP/kxlab/plan/plan.json" --out "$RUNNER_TEMP/kxlab/result"
      - name: Upload the result
        if: always()
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: kxlab-result
          path: ${{ runner.temp }}/kxlab/result
          overwrite: true
