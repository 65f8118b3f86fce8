name: kxlab gate
description: Build, boot and size a kernel pull request against its base.

inputs:
  tree:
    description: The kernel's checkout.
    default: .
  shard:
    description: Run one architecture and upload its result for a later job to judge. Empty runs and judges all.
    default: ""
  target-branch:
    description: What a plain branch is compared with. Empty means the default branch.
    default: ""
  plan:
    description: A file from `kxlab gate plan --out`, to run exactly that plan. Empty computes the plan in this job.
    default: ""
  token:
    description: Reads the repository, its pull requests and its runs. No build sees it.
    default: ${{ github.token }}

outputs:
  verdict:
    description: pass, fail or unjudged; empty for a shard.
    value: ${{ steps.verdict.outputs.verdict }}

runs:
  using: composite
  steps:
    - name: Choose the base and the targets
      id: plan
      shell: bash
      env:
        GITHUB_TOKEN: ${{ inputs.token }}
        # A tree that planning imports must not replace the one that the restored builds are of.
        KXLAB_CACHE: ${{ runner.temp }}/kxlab/plan-cache
        TREE: ${{ inputs.tree }}
        SHARD: ${{ inputs.shard }}
        PLAN: ${{ inputs.plan }}
        BRANCH: ${{ inputs.target-branch }}
      run: |
        "$GITHUB_ACTION_PATH/ci/just" kxlab gate plan --tree "$TREE" --shard "$SHARD" --target-branch "$BRANCH" \
          --plan "$PLAN"

    - name: Install micromamba, with which set-up installs GCC 16
      uses: mamba-org/setup-micromamba@f457c30a868e4760d3a6fcea5f25dc655b8edf39 # v3
      with:
        micromamba-version: 2.8.1-0
        init-shell: none
        generate-run-shell: false

    - name: Install compilers and QEMU
      shell: bash
      env:
        TOOLCHAINS: ${{ steps.plan.outputs.toolchains }}
      run: xargs --no-run-if-empty "$GITHUB_ACTION_PATH/ci/just" setup <<<"$TOOLCHAINS"

    # Ubuntu denies bubblewrap its user namespace. A runner of your own is left as it is.
    - name: Allow the build sandbox
      if: runner.environment == 'github-hosted' && !job.container.id
      shell: bash
      run: sudo sysctl --ignore --write kernel.apparmor_restrict_unprivileged_userns=0

    - name: Restore the builds of the previous push
      id: change-cache
      if: steps.plan.outputs.change-key != ''
      uses: actions/cache/restore@cdf6c1fa76f9f475f3d7449005a359c84ca0f306 # v5.0.3
      with:
        path: ${{ runner.temp }}/kxlab/cache/v1
        key: ${{ steps.plan.outputs.change-key }}
        restore-keys: ${{ steps.plan.outputs.change-prefix }}

    - name: Restore the builds of the target branch
      id: branch-cache
      uses: actions/cache/restore@cdf6c1fa76f9f475f3d7449005a359c84ca0f306 # v5.0.3
      with:
        path: ${{ runner.temp }}/kxlab/cache/v1
        key: ${{ steps.plan.outputs.branch-key }}
        restore-keys: ${{ steps.plan.outputs.branch-prefixes }}

    - name: Build, boot and measure
      shell: bash
      env:
        GITHUB_TOKEN: ${{ inputs.token }}
        KXLAB_CACHE: ${{ runner.temp }}/kxlab/cache
        TREE: ${{ inputs.tree }}
        SHARD: ${{ inputs.shard }}
        PLAN: ${{ inputs.plan }}
        BASE: ${{ steps.plan.outputs.base }}
      run: |
        "$GITHUB_ACTION_PATH/ci/just" kxlab gate run --tree "$TREE" --shard "$SHARD" --base "$BASE" \
          --plan "$PLAN" --trim-cache --out "$RUNNER_TEMP/kxlab/shards"

    - name: Save the builds
      if: >-
        steps.plan.outputs.save-key != ''
        && steps.plan.outputs.save-key != steps.change-cache.outputs.cache-matched-key
        && steps.plan.outputs.save-key != steps.branch-cache.outputs.cache-matched-key
      uses: actions/cache/save@cdf6c1fa76f9f475f3d7449005a359c84ca0f306 # v5.0.3
      with:
        path: ${{ runner.temp }}/kxlab/cache/v1
        key: ${{ steps.plan.outputs.save-key }}

    - name: Upload the shard
      if: inputs.shard != ''
      uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
      with:
        name: kxlab-shard-${{ inputs.shard }}
        path: ${{ runner.temp }}/kxlab/shards
        overwrite: true

    - name: Decide the verdict
      id: verdict
      if: always() && inputs.shard == ''
      shell: bash
      env:
        GITHUB_TOKEN: ${{ inputs.token }}
        PLAN: ${{ inputs.plan }}
      run: |
        "$GITHUB_ACTION_PATH/ci/just" kxlab gate verdict "$RUNNER_TEMP/kxlab/shards" --plan "$PLAN" \
          --out "$RUNNER_TEMP/kxlab/result"

    - name: Upload the result
      if: always() && inputs.shard == ''
      uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
      with:
        name: kxlab-result
        path: ${{ runner.temp }}/kxlab/result
        overwrite: true
