# Copy to .github/workflows/ in a kernel repository. In `uses`, put your kxlab and its commit.
name: kxlab comment

# A fork's own run cannot comment. This one runs none of the pull request's code.
on: # zizmor: ignore[dangerous-triggers]
  workflow_run:
    workflows: [kxlab]
    types: [completed]

permissions: {}

# Two runs at once would each write a first comment.
concurrency:
  group: kxlab-comment-${{ github.event.workflow_run.head_repository.id }}-${{ github.event.workflow_run.head_branch }}

jobs:
  comment:
    uses: OWNER/kxlab/.github/workflows/gate-comment.yml@0000000000000000000000000000000000000000
    permissions:
      contents: read
      actions: read # the other run's artifact
      pull-requests: write # the comment
