"""Native code for the CPU that Python runs on."""
