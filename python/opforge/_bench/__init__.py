"""`opforge bench`: each operator checked, then timed beside its peers."""
