"""Reading and checking what an updater is built with."""
