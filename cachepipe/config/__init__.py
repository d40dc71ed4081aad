"""The recipe: one strict schema that imports no ML library."""
