"""The names under which pickled models look for their hooks."""

from ._weights.loads import merge_load as _merge
from ._weights.loads import share_versions as _share_versions

__all__ = ["_merge", "_share_versions"]
