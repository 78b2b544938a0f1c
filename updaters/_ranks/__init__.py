"""Agreeing and averaging across ranks: DDP, FSDP2, pipeline stages and XLA replicas."""
