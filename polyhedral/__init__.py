"""Internal: tile IR to dataflow IR. The only place that knows isl."""
