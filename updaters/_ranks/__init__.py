"""Agreeing and averaging across ranks: DDP, `process_group`, FSDP2 and pipeline stages."""
