"""Files: local and remote folders, Parquet tables, locks and the workspace layout."""
