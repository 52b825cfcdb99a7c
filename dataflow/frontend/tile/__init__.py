"""The tile language's front end: TileLang's spelling, traced to the tile IR by the shared engine."""
