# Include from a kernel repository's .gitlab-ci.yml, and set KXLAB_URL and KXLAB_REF there.
# See docs/gate.md.

.kxlab:
  stage: test
  # Debian with micromamba, with which set-up installs GCC 16. uv installs Python 3.15.
  image:
    name: mambaorg/micromamba:debian12-slim
    entrypoint: [""]
    docker:
      user: root
  interruptible: true
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
      variables:
        KXLAB_BRANCH_CACHE_POLICY: pull
        KXLAB_CHANGE_CACHE_POLICY: pull-push
    # Merge requests restore the base builds that these pipelines save.
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
      variables:
        KXLAB_BRANCH_CACHE_POLICY: pull-push
        KXLAB_CHANGE_CACHE_POLICY: pull
  before_script:
    - apt-get update
    - apt-get install --yes --no-install-recommends ca-certificates git
    - KXLAB_HOME=$(mktemp -d)
    - git -C "$KXLAB_HOME" init --quiet
    - git -C "$KXLAB_HOME" fetch --quiet --depth 1 "${KXLAB_URL:?}" "${KXLAB_REF:?}"
    - git -C "$KXLAB_HOME" checkout --quiet FETCH_HEAD
    # GitLab caches and uploads only what is inside the checkout.
    - export KXLAB_CACHE="$CI_PROJECT_DIR/.kxlab/cache"

kxlab-plan:
  extends: .kxlab
  variables:
    GIT_SUBMODULE_STRATEGY: recursive
  script:
    # Only the profile auto needs compilers here.
    - outputs=$("$KXLAB_HOME/ci/just" kxlab gate plan)
    - echo "$outputs" | sed -n 's/^auto-toolchains://p' | xargs --no-run-if-empty "$KXLAB_HOME/ci/just" setup
    - '"$KXLAB_HOME/ci/just" kxlab gate plan --out .kxlab/plan.json'
  artifacts:
    paths: [.kxlab/plan.json]

kxlab-shard:
  extends: .kxlab
  needs: [kxlab-plan]
  variables:
    GIT_SUBMODULE_STRATEGY: recursive
  parallel:
    matrix:
      - KXLAB_SHARD: [x86_64, arm64, riscv64, s390x, sparc64]
  script:
    - outputs=$("$KXLAB_HOME/ci/just" kxlab gate plan --shard "$KXLAB_SHARD" --plan .kxlab/plan.json)
    - echo "$outputs" | sed -n 's/^toolchains://p' | xargs --no-run-if-empty "$KXLAB_HOME/ci/just" setup
    - '"$KXLAB_HOME/ci/just" kxlab gate run --shard "$KXLAB_SHARD" --plan .kxlab/plan.json --trim-cache --out .kxlab/shards'
  cache:
    - key: kxlab-$KXLAB_SHARD-change-$CI_MERGE_REQUEST_IID
      paths: [.kxlab/cache/v1]
      policy: $KXLAB_CHANGE_CACHE_POLICY
    - key: kxlab-$KXLAB_SHARD-branch
      paths: [.kxlab/cache/v1]
      policy: $KXLAB_BRANCH_CACHE_POLICY
      # Without this, merge requests cannot read the cache of a protected branch.
      unprotect: true
  artifacts:
    paths: [.kxlab/shards]

kxlab-verdict:
  extends: .kxlab
  needs: [kxlab-plan, kxlab-shard]
  when: always
  script:
    - '"$KXLAB_HOME/ci/just" kxlab gate verdict .kxlab/shards --plan .kxlab/plan.json --out .kxlab/result'
  artifacts:
    when: always
    expose_as: kxlab report
    paths: [.kxlab/result/]
    reports:
      junit: .kxlab/result/report.xml
