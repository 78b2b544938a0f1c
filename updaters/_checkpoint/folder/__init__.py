"""`Updater.save` and `Updater.load`. Most of it is imported at the first call, since torch's part loads slowly."""
