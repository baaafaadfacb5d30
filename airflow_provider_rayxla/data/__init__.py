"""Source files to raw rows, and raw rows to prepared ones.

Each of these imports only from those listed before it:

1. `read_options` checks the user's options. Airflow imports it, so it and this file must not import pyarrow or pandas.
2. `refusals` has the error for a file that cannot be read.
3. `schema` decides the type of every column, and converts values to it.
4. `readers` turns one local file into Arrow tables.
5. `sources` downloads a dataset's files, reads them with one set of types, and assigns each row to a split.
6. `prepare` runs the user's transform on raw rows.
7. `statistics` measures the prepared columns.
"""
