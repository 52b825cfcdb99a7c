"""TT-Lang's early dialect, imported as `ttlang`. docs/ttlang.md gives its rules."""
