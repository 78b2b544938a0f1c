"""What waits for an update's outcome: the count, the schedulers and deferred calls."""
