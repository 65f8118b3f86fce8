"""Parsers for Makefiles, Kconfig files and #if directives. None executes what it parses."""
