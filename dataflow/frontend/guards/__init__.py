"""What a trace takes from Python, and tests that it has not changed since."""
