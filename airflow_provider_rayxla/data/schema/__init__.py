"""The types of columns, and their forms in Arrow, pandas and NumPy."""
