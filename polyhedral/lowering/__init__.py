"""From a mapping to each core's reader, compute and writer programs."""
