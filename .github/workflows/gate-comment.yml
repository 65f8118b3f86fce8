# The gate's comment, for a kernel repository to call on workflow_run. See docs/gate.md.
# It has write access, so it never checks the kernel out and runs nothing from the artifact.
name: kxlab gate comment

on:
  workflow_call:
    inputs:
      runs-on:
        description: The label of a Debian or Ubuntu runner.
        type: string
        default: ubuntu-24.04

permissions: {}

jobs:
  comment:
    name: comment
    runs-on: ${{ inputs.runs-on }}
    permissions:
      contents: read
      actions: read # the other run's artifact
      pull-requests: write # the comment
    steps:
      - name: Get kxlab, at this workflow's own commit
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          repository: ${{ job.workflow_repository }}
          ref: ${{ job.workflow_sha }}
          path: kxlab
          persist-credentials: false
      - name: Get the result
        # Without one, the comment says that the run is unjudged.
        continue-on-error: true
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: kxlab-result
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}
          path: ${{ runner.temp }}/kxlab/result
      - name: Write the comment
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: kxlab/ci/just kxlab gate comment "$RUNNER_TEMP/kxlab/result"
