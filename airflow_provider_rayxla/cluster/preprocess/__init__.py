"""Reading sources, fitting a state and transforming rows into the cache."""
