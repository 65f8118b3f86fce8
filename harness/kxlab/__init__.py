"""kxlab: a cross-architecture test lab for Linux kernel patches."""
