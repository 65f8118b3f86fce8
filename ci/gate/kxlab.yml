# Copy to .github/workflows/ in a kernel repository. In `uses`, put your kxlab and its commit.
name: kxlab

on:
  pull_request:
    types: [opened, reopened, synchronize, labeled, unlabeled]
  merge_group:
  # Pull requests restore the base builds that these runs save.
  push:
    branches: [main, master]

permissions: {}

concurrency:
  group: kxlab-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  gate:
    uses: OWNER/kxlab/.github/workflows/gate.yml@0000000000000000000000000000000000000000
    permissions:
      contents: read
      actions: read # which commit an acceptance is for
      pull-requests: read # who gave it
