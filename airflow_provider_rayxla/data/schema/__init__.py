"""The types of columns, and their forms in Arrow, pandas and NumPy.

- `widening` has the one rule for a column whose values come in two types. All the steps below use it.
- `text_columns` infers the type of a column of a CSV file, with `value_shapes` and `conversions`.
- `declared` applies the user's `column_types`, `date_formats` and `null_values` to columns that already have a type.
- `raw_types` finds one type for a raw column across a dataset's files, and `column_order` one order of the columns.
- `columns` turns what a transform returns into Arrow, with `arrays`, and finds one schema for all shards.
"""
