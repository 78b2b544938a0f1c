"""What torch_xla needs: its replicas, a step that can be undone, tracing ahead, and logging without a copy."""
