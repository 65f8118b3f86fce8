"""Architectures and the settings in kxlab.toml."""
