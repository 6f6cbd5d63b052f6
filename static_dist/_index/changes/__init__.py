"""Changes to a built index: removals and moves between subsets, additions, and compaction."""
