"""Static analyses of the IR, each written once for the passes, the polyhedral stage and every back end."""
