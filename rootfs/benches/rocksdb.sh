#!/bin/sh
# RocksDB's db_bench deletes keys in order, with a write to its log for each.
# unit: delete
# packages: rocksdb-tools
# memory: 512
set -eu

keys=20000
if [ -n "${KXLAB_TIMED-}" ]; then keys=500000; fi
set -- db_bench --db=/tmp/rocksdb --benchmarks=deleteseq --seed=1 --progress_reports=false

# The first start faults the libraries in.
"$@" --num=100 >/dev/null
/kxlab/init --measure "$keys" "$@" --num="$keys" >/tmp/db_bench.out

if ! grep -q "^deleteseq .* $keys operations" /tmp/db_bench.out; then
    cat /tmp/db_bench.out
    echo "db_bench did not delete every key"
    exit 1
fi
