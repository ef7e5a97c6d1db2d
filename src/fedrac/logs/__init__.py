"""Read the steps that a client has recorded, from CSV, Parquet or a Minari dataset."""
