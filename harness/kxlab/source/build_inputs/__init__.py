"""Decides which untracked files a build reads, from the references between files."""
