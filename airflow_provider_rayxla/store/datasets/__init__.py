"""The preprocessing cache: recipes, sources, parts, fitted states and published datasets."""
