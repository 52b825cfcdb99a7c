"""The explicit language: programs, circular buffers, copies and semaphores."""
