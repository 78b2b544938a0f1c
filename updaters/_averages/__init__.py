"""Whatever follows the weights: `averages=` and `ema=`."""
