"""What follows an update once its outcome is known: the count, schedulers, the EMA and deferred calls."""
