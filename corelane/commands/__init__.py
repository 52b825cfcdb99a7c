"""Internal: one module for each command. `register` adds its parser, whose `action` runs it."""
