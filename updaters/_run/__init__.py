"""One training run: its fields, the parts that it owns, and the pipeline that updates them."""
