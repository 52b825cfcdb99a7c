"""The traffic between cores that a mapping calls for."""
