"""The polyhedral model of a launch: its domains, accesses and dependences."""
