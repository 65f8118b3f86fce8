"""Descriptor use does not grow with the cache, and no descriptor is too high to wait on."""

import fcntl
import os
import resource
from contextlib import ExitStack

from kxlab import process
from kxlab.cache import Cache
from support.long_series import check_series_under_limit


def test_cache_hits_and_misses_keep_no_descriptor_and_still_block_pruning():
    with Cache() as cache, Cache() as other_cache:
        descriptor_count = len(os.listdir("/proc/self/fd"))
        for index in range(20):
            cache.ensure_entry("things", f"present-{index}", lambda _: None)
            assert cache.get_entry("things", f"absent-{index}") is None
        assert len(os.listdir("/proc/self/fd")) == descriptor_count
        other_cache.prune_entries(-1)
        assert len(other_cache.list_keys("things")) == 20


def test_a_descriptor_above_1023_can_be_awaited():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        reader, writer = os.pipe()
        high_reader = fcntl.fcntl(reader, fcntl.F_DUPFD, 1024)
        for descriptor in (reader, writer, high_reader):
            stack.callback(os.close, descriptor)
        assert process.wait_for_descriptors([high_reader], timeout=0) == []
        os.write(writer, b"x")
        assert process.wait_for_descriptors([high_reader]) == [high_reader]


def test_each_patch_under_a_low_descriptor_limit(tmp_path):
    check_series_under_limit(tmp_path, patch_count=6, descriptor_limit=40)
