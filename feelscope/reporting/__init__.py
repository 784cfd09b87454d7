"""Drawing figures and writing pages and tables. Nothing is decided here."""
