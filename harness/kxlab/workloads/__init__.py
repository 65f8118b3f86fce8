"""What guests run: smoke tests, benchmarks, KUnit suites, kselftests and the user's tests."""
