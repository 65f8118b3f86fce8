"""The records that pass between stages and make up result.json."""
