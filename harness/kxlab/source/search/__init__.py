"""Text searches over a whole source tree, cached for each snapshot."""
