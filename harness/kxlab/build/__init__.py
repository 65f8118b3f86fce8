"""Configures and builds kernels, in a sandbox and with caching."""
