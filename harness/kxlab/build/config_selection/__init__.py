"""--profile auto: the targets and options that build a change's code."""
