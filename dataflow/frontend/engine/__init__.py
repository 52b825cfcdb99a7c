"""The engine that every language shares: it walks a function's syntax tree, and emits IR for what is not constant."""
