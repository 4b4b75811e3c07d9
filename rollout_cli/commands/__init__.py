"""The subcommands of `rollout`, one per file. Each defers its slow imports, so help and usage errors are fast."""
